"""The kernels that multiply pairs of bfloat16. The products of such numbers are exact, so only the sums round."""

import itertools

import pytest
import torch
from native_nodes import each_bfloat16_library, run_node, strided

pytestmark = each_bfloat16_library

LAYOUTS = [
    lambda rows, columns, dtype: torch.randn(rows, columns, dtype=dtype),
    lambda rows, columns, dtype: torch.randn(columns, rows, dtype=dtype).T,
    lambda rows, columns, dtype: torch.randn(rows, 2 * columns + 1, dtype=dtype)[:, 1::2],
]
DTYPES = [torch.bfloat16, torch.float32]


def rounded(x):
    return x.bfloat16().double()


def product(library, a, b, addend=None, rows=None, depths=None, threads=2):
    inputs = [*strided(a), *strided(b), *strided(addend), rows, depths]
    return run_node(library, "Product", inputs, threads=threads, bfloat16=1)[0].double()


@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_sizes_in_every_layout(library, dtype):
    sizes = [(3, 2, 0), (1, 1, 1), (1, 67, 131), (67, 1, 17), (16, 64, 32), (53, 149, 801)]
    for left, right, (height, width, depth) in itertools.product(LAYOUTS, LAYOUTS, sizes):
        a, b, bias = left(height, depth, dtype), right(depth, width, dtype), torch.randn(width)
        torch.testing.assert_close(product(library, a, b, bias), rounded(a) @ rounded(b) + bias, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_and_depths_marked_as_zero_are_not_read(library, layout):
    nonzero = torch.rand(1031) < 0.4
    dense, other, weight = (layout(*shape, torch.bfloat16) for shape in [(1031, 43), (1031, 29), (43, 29)])
    clean = dense.double() * nonzero[:, None]
    assert torch.equal(run_node(library, "NonzeroRows", strided(clean.bfloat16()), [torch.bool])[0], nonzero)
    dense[~nonzero] = torch.nan
    actual = product(library, dense, weight, rows=nonzero), product(library, dense.T, other, depths=nonzero)
    torch.testing.assert_close(actual, (clean @ weight.double(), clean.T @ other.double()), rtol=1e-5, atol=2e-4)


def test_an_infinity_stays_in_its_row_and_threads_change_no_bit(library):
    a, b = torch.randn(99, 33), torch.rand(33, 130) + 1
    a[7, -1] = torch.inf
    result = product(library, a, b)
    assert result.isinf().all(1).nonzero().tolist() == [[7]] and not result.isnan().any()
    assert torch.equal(result, product(library, a, b, threads=64))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("x_shape", "filters_shape", "stride", "groups"),
    [((3, 38, 13, 9), (70, 38, 3, 3), 1, 1), ((2, 34, 5, 7), (18, 34, 1, 1), 2, 1), ((1, 12, 21), (8, 6, 4), 3, 2)],
)
def test_convolutions(library, dtype, x_shape, filters_shape, stride, groups):
    x, filters = torch.randn(x_shape, dtype=dtype), torch.randn(filters_shape, dtype=dtype)
    sliding = {name: [value] * (x.dim() - 2) for name, value in [("stride", stride), ("padding", 1), ("dilation", 1)]}
    exact = [rounded(each).requires_grad_() for each in (x, filters)]
    y = torch.convolution(*exact, None, *sliding.values(), False, [0] * (x.dim() - 2), groups)
    grad = torch.randn(y.shape, dtype=dtype)
    grad_x, grad_filters = torch.autograd.grad(y, exact, rounded(grad))
    x, grad = x.movedim(1, -1), grad.movedim(1, -1)
    for op, operands, more, expected in [
        ("HalfConvolution", (x, filters), {}, y.movedim(1, -1)),
        ("HalfConvolution", (grad, filters), {"transposed": 1}, grad_x.movedim(1, -1)),
        ("HalfConvolutionFilterGrad", (x, grad), {}, grad_filters),
    ]:
        result, unit = (torch.bfloat16, 2**-8) if op == "HalfConvolution" else (torch.float32, 1e-5)
        (actual,) = run_node(library, op, [torch.tensor(expected.shape), *operands], [result], **sliding, **more)
        torch.testing.assert_close(actual.double(), expected, rtol=unit, atol=2e-4)


def test_another_dtype_is_refused(library):
    with pytest.raises(Exception, match="must be bfloat16 or float32"):
        product(library, torch.ones(2, 2).half(), torch.ones(2, 2))
    with pytest.raises(Exception, match="must be float32"):
        run_node(library, "Product", [*strided(torch.ones(2, 2).bfloat16()), *strided(torch.ones(2, 2))])
