import pytest
import torch
from native_nodes import each_library, run_node

pytestmark = each_library


def run(library, op, *inputs):
    return run_node(library, op, inputs, outputs=[torch.float64])[0]


def test_exp_is_within_two_units_in_the_last_place(library):
    edges = [0, -torch.inf, torch.inf, torch.nan, 709.78, 709.79, -745.1, -745.2, 1e300, -1e300, 1e-320]
    x = torch.cat([torch.linspace(-750, 712, 30_001, dtype=torch.float64), torch.tensor(edges, dtype=torch.float64)])
    torch.testing.assert_close(run(library, "DoubleExp", x), x.exp(), rtol=2 * 2**-52, atol=5e-324, equal_nan=True)


@pytest.mark.parametrize("shape", [(5, 1), (2, 3, 13), (300, 64), (0, 4), (5, 0)])
def test_softmax_and_its_gradient(library, shape):
    x, gradient = (30 * torch.randn(shape, dtype=torch.float64) for _ in range(2))
    for row, special in zip(x.flatten(0, -2), (-torch.inf, torch.inf, torch.nan), strict=False):
        row[-1:] = special
    y = x.requires_grad_().softmax(-1)
    actual = run(library, "DoubleSoftmax", x), run(library, "DoubleSoftmaxGradient", gradient, y)
    expected = y, *torch.autograd.grad(y, x, gradient)
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=1e-13, equal_nan=True)


def test_a_gradient_of_another_shape_is_an_error(library):
    with pytest.raises(Exception, match="a gradient for each result"):
        run(library, "DoubleSoftmaxGradient", torch.ones(2, 3).double(), torch.ones(3, 2).double())
