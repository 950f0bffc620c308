from functools import partial

import pytest
import torch
import torch.nn.functional as F
from native_nodes import each_library, run_node

pytestmark = each_library

WITH_INDICES = (torch.float32, torch.int64)


def stored(x):
    return x.movedim(1, -1)


def run(library, op, like, *images, outputs=(torch.float32,), **attributes):
    inputs = [torch.tensor(stored(like).shape), *map(stored, images)]
    return [y.movedim(-1, 1) for y in run_node(library, op, inputs, outputs, **attributes)]


def check_max(library, x, pool, **attributes):
    y, indices = pool(x.requires_grad_(), return_indices=True)
    actual = run(library, "MaxPool", y, x, outputs=WITH_INDICES, **attributes)
    torch.testing.assert_close(actual, [y, indices], rtol=0, atol=0, equal_nan=True)
    grad = torch.randn_like(y)
    torch.testing.assert_close(run(library, "MaxPoolGrad", x, grad, indices), list(torch.autograd.grad(y, x, grad)))


def check_average(library, x, pool, **attributes):
    y = pool(x.requires_grad_())
    torch.testing.assert_close(run(library, "AveragePool", y, x, **attributes), [y])
    grad = torch.randn_like(y)
    actual = run(library, "AveragePoolGrad", x, grad, **attributes)
    torch.testing.assert_close(actual, list(torch.autograd.grad(y, x, grad)))


SHAPES = [(1, 1, 5, 5), (0, 3, 7, 7), (1, 67, 23, 19), (3, 17, 8, 11), (2, 5, 5, 7, 6)]
WINDOWS = [(2, 2, 0, False), (3, 2, 1, False), (3, 2, 1, True), (2, 3, 1, True), (3, 1, 0, False)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sliding_windows(library, shape):
    axes = len(shape) - 2
    max_pool, average_pool = getattr(F, f"max_pool{axes}d"), getattr(F, f"avg_pool{axes}d")
    for *window, ceil in WINDOWS:
        sliding = {name: [value] * axes for name, value in zip(("kernel", "stride", "padding"), window, strict=True)}
        settings = dict(zip(("kernel_size", "stride", "padding"), window, strict=True), ceil_mode=ceil)
        for step in (1, 2):
            ties = torch.randint(4, shape).float()
            check_max(library, ties, partial(max_pool, **settings, dilation=step), dilation=[step] * axes, **sliding)
        for counts, divisor in [(True, None), (False, None), (True, 5)]:
            pool = partial(average_pool, **settings, count_include_pad=counts, divisor_override=divisor)
            check_average(library, torch.randn(shape), pool, counts_padding=counts, divisor=divisor or 0, **sliding)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("size", [1, 3, 9])
def test_adaptive_windows(library, shape, size):
    axes = len(shape) - 2
    check_max(library, torch.randn(shape), partial(getattr(F, f"adaptive_max_pool{axes}d"), output_size=size))
    check_average(library, torch.randn(shape), partial(getattr(F, f"adaptive_avg_pool{axes}d"), output_size=size))


def test_a_maximum_keeps_nan_and_minus_infinity(library):
    x = torch.tensor([-torch.inf, torch.nan, 1])[torch.randint(3, (2, 9, 8, 8))]
    x[0] = -torch.inf
    check_max(library, x, partial(F.max_pool2d, kernel_size=3, stride=2), kernel=[3, 3], stride=[2, 2])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_outside_the_image_is_an_error(library, index):
    with pytest.raises(Exception, match="out of"):
        run(library, "MaxPoolGrad", torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 1), index))


def test_shapes_that_do_not_fit_are_an_error(library):
    with pytest.raises(Exception, match="keeps the rank, the batch and the channels"):
        run(library, "AveragePool", torch.ones(1, 3, 2, 2), torch.ones(1, 2, 4, 4))
