import pytest
import torch
import torch.nn.functional as F
from kernel_use import leaf, matches_eager, run_on_ort

from ort_strategy.runtime.native import kernel_library

pytestmark = pytest.mark.skipif(
    getattr(kernel_library(), "isa", "portable") == "portable", reason="products are ONNX Runtime's own here"
)


def test_a_linear_layer_is_one_kernel_with_no_copy():
    forward, backward = matches_eager(F.linear, leaf(3, 5, 7), leaf(11, 7), leaf(11))
    assert forward == {"Product": 1}
    assert (backward["Product"], backward["NonzeroRows"], backward["Transpose"]) == (2, 1, 0)


def test_residuals_and_sums_of_gradients_are_added_by_the_products():
    def function(x, first, second):
        x = x + F.linear(x, first)
        return F.linear(x, second) + x

    forward, backward = matches_eager(function, leaf(3, 5, 7), leaf(7, 7), leaf(7, 7))
    assert (forward["Product"], backward["Product"]) == (2, 4)
    assert forward["FusedRows"] + backward["FusedRows"] <= 2


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b, c: a @ b + c, [(5, 7), (7, 3), (2, 5, 3)]),
        (lambda a, b, c: a @ b + c, [(2, 5, 7), (7, 3), (5, 3)]),
        (lambda a, b, c: (a @ b).view(3, 5) + c, [(5, 7), (7, 3), (5,)]),
        (lambda a, b: (y := a @ b) + y, [(5, 7), (7, 3)]),
        (lambda a, b, c: ((y := a @ b) + c, y), [(5, 7), (7, 3), (3,)]),
        (lambda a, b, c: torch.baddbmm(c, a.mT, b[:, ::2], beta=2), [(2, 7, 5), (2, 14, 3), (5, 3)]),
    ],
    ids=["larger total", "repeated addend", "other rows", "twice", "also returned", "stack of views"],
)
def test_additions_that_are_harder_to_fold(function, shapes):
    assert matches_eager(function, *(leaf(*shape) for shape in shapes))[0]["Product"] == 1


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_never_reads_the_rows_that_have_no_gradient(transposed):
    def function(x, weight):
        return (x @ (weight.T if transposed else weight))[::2]

    x, weight = leaf(9, 7), leaf(7, 7)
    matches_eager(function, x, weight)
    clean = run_on_ort(function, x, weight)[0]
    x.data[1] = torch.nan
    torch.testing.assert_close(run_on_ort(function, x, weight)[0], clean)


def test_a_nan_gradient_reaches_the_weight_through_a_row_of_zeros():
    x = torch.zeros(4, 3, requires_grad=True)
    matches_eager(lambda x, weight, scale: (x @ weight) * scale, x, leaf(3, 5), torch.tensor(torch.nan))


def test_float64_keeps_its_precision():
    a, b = leaf(5, 7, dtype=torch.float64), leaf(7, 3, dtype=torch.float64)
    assert "Product" not in matches_eager(torch.matmul, a, b, tolerance=1e-13)[0]
