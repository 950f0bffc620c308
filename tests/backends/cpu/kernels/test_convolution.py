import random

import pytest
import torch
from native_nodes import each_library, run_node

pytestmark = each_library


def stored(x):
    return x.movedim(1, -1)


def shape(x):
    return torch.tensor(x.shape)


def problem(batch, inputs, outputs, size, kernel, stride=1, padding=0, dilation=1, groups=1, seed=0):
    """Tensors in float64, and the attributes."""
    torch.manual_seed(seed)
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    sliding = {name: [value] * len(size) if isinstance(value, int) else value for name, value in settings.items()}
    x = torch.randn(batch, inputs, *size, dtype=torch.float64, requires_grad=True)
    filters = torch.randn(outputs, inputs // groups, *kernel, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(outputs, dtype=torch.float64)
    y = torch.convolution(x, filters, bias, *sliding.values(), False, [0] * len(size), groups)
    return x, filters, bias, y, torch.randn_like(y), sliding


def run_all(library, x, filters, bias, y, grad, sliding, threads=2):
    """The result and both gradients."""
    x, grad, filters, bias = (tensor.float() for tensor in (stored(x), stored(grad), filters, bias))
    calls = [
        ("Convolution", [shape(grad), x, filters, bias], {}),
        ("Convolution", [shape(x), grad, filters], {"transposed": 1, "gradient": 1}),
        ("ConvolutionFilterGrad", [shape(filters), x, grad], {}),
    ]
    return [run_node(library, op, inputs, threads=threads, **sliding, **more)[0] for op, inputs, more in calls]


def check(library, *arguments, threads=2, **settings):
    x, filters, _, y, grad, _ = parts = problem(*arguments, **settings)
    grad_x, grad_filters = torch.autograd.grad(y, (x, filters), grad)
    expected = [stored(y), stored(grad_x), grad_filters]
    for result, wanted in zip(run_all(library, *parts, threads), expected, strict=True):
        scale = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(result.double(), wanted, rtol=0, atol=1e-5 * scale)


CASES = {
    "one element": ((1, 1, 1, [1], [1]), {}),
    "empty batch": ((0, 3, 5, [7, 7], [3, 3]), {}),
    "stem": ((2, 3, 17, [37, 29], [7, 7]), {"stride": 2, "padding": 3}),
    "patches": ((3, 3, 67, [13, 18], [4, 4]), {"stride": 4}),
    "pointwise": ((3, 301, 83, [5, 7], [1, 1]), {}),
    "shortcut": ((3, 19, 35, [9, 10], [1, 1]), {"stride": 2}),
    "three by three": ((3, 37, 71, [23, 17], [3, 3]), {"padding": 1}),
    "three by three, unpadded": ((5, 32, 16, [16, 19], [3, 3]), {}),
    "three by three, overpadded": ((5, 17, 33, [11, 13], [3, 3]), {"padding": [3, 2]}),
    "three by three, many tiles": ((7, 16, 16, [61, 59], [3, 3]), {"padding": 1}),
    "one pixel": ((7, 40, 24, [1, 1], [3, 3]), {"padding": 1}),
    "taps that miss the image": ((7, 11, 9, [2, 3], [3, 5]), {"padding": [5, 2], "dilation": [5, 1], "stride": 2}),
    "only padding": ((2, 3, 5, [1], [1]), {"padding": 2, "stride": 3}),
    "three by three of one line": ((2, 16, 16, [1, 6], [3, 3]), {"padding": 3}),
    "depthwise": ((2, 77, 77, [19, 23], [7, 7]), {"padding": 3, "groups": 77}),
    "depthwise, strided": ((2, 32, 32, [12, 9], [3, 3]), {"stride": 2, "groups": 32}),
    "depth multiplier": ((2, 5, 15, [8, 9], [3, 3]), {"padding": 1, "groups": 5}),
    "grouped": ((2, 51, 57, [11, 9], [3, 3]), {"padding": 1, "groups": 3}),
    "audio": ((2, 1, 33, [4001], [10]), {"stride": 5}),
    "long filter": ((2, 24, 24, [97], [64]), {"padding": 32, "groups": 4}),
    "volume": ((2, 5, 9, [5, 6, 7], [3, 2, 3]), {"stride": [1, 2, 3], "padding": 1}),
}


@pytest.mark.parametrize(("arguments", "settings"), CASES.values(), ids=CASES)
def test_results_and_gradients(library, arguments, settings):
    check(library, *arguments, **settings)


def test_random_geometries(library):
    draw = random.Random(0)
    for seed in range(60):
        axes, groups = draw.randint(1, 3), draw.choice([1, 1, 2, 9])
        kernel, stride, dilation = ([draw.randint(1, most) for _ in range(axes)] for most in (4, 4, 3))
        padding = [draw.randint(0, 4) for _ in range(axes)]
        spans = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
        size = [max(span, 1) + draw.randint(0, 30 // axes**2) for span in spans]
        inputs, outputs = (groups * draw.choice([1, 1, 3, 8, 17]) for _ in range(2))
        geometry = (size, kernel, stride, padding, dilation, groups, seed)
        check(library, draw.randint(1, 3), inputs, outputs, *geometry, threads=draw.randint(1, 3))


@pytest.mark.parametrize("case", ["stem", "three by three, many tiles", "depthwise"])
def test_threads_do_not_change_a_bit(library, case):
    arguments, settings = CASES[case]
    parts = problem(*arguments, **settings)
    assert all(map(torch.equal, run_all(library, *parts, threads=1), run_all(library, *parts, threads=64)))


@pytest.mark.parametrize("case", ["stem", "three by three", "depthwise", "grouped"])
def test_a_nan_reaches_what_it_reaches_in_torch(library, case):
    arguments, settings = CASES[case]
    x, filters, bias, y, grad, sliding = problem(*arguments, **settings)
    x.data[0, 1, 5, 4] = grad[1, 2, 4, 5] = torch.nan
    y = torch.convolution(x, filters, bias, *sliding.values(), False, [0, 0], settings.get("groups", 1))
    grad_x, grad_filters = torch.autograd.grad(y, (x, filters), grad)
    results = run_all(library, x, filters, bias, y, grad, sliding)
    for result, wanted in zip(results, [stored(y), stored(grad_x), grad_filters], strict=True):
        assert torch.equal(result.isnan(), wanted.isnan())


@pytest.mark.parametrize(
    ("result", "x", "filters", "bias", "message"),
    [
        ([2, 5, 4], [2, 5, 3], [4, 2, 1], 4, "do not fit its channels"),
        ([2, 5, 5], [2, 5, 3], [4, 3, 1], 5, "do not fit its channels"),
        ([3, 5, 4], [2, 5, 3], [4, 3, 1], 4, "differ in batch size"),
        ([2, 5, 4], [2, 5, 3], [4, 3, 1, 1], 4, "differ in rank"),
        ([2, 5, 4], [2, 5, 3], [4, 3, 1], 3, "one bias for each channel"),
        ([2, 5, 4], [2, 5, 3], [4, 0, 1], 4, "filters are empty"),
        ([2, 4], [2, 3], [4, 3], 4, "a spatial dimension"),
    ],
)
def test_shapes_that_do_not_fit_are_an_error(library, result, x, filters, bias, message):
    with pytest.raises(Exception, match=message):
        run_node(library, "Convolution", [torch.tensor(result), *map(torch.zeros, (x, filters, bias))])


def test_a_stride_of_zero_is_an_error(library):
    with pytest.raises(Exception, match="out of range"):
        run_node(library, "Convolution", [torch.tensor([1, 1, 1]), *torch.zeros(2, 1, 1, 1)], stride=[0])
