"""Generated kernels, in each way that a program can be spread over threads."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from gpu_kit import HAS_GPU, assert_trains_as_eager, check_without_a_gpu, leaf, run_sanitized
from graph_kit import TOLERANCES, assert_same, on_ort, outcome
from kernel_use import Calls, needs_kernels, results_and_gradients, run_on_ort
from random_graphs import check_random_graph
from torch import nn

from ort_strategy import ORTModule, backends, report
from ort_strategy.backends.cuda import codegen, launch, variant
from ort_strategy.dynamo import sampling
from ort_strategy.errors import ORTWarning


def check(function, *inputs, symbolic=False):
    assert_same(on_ort(function, *inputs, symbolic=symbolic), outcome(function, inputs))


@needs_kernels
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[] if seed < 8 or HAS_GPU else pytest.mark.slow) for seed in range(100)]
)
def test_random_graphs_keep_every_value(device, launches, seed):
    check_random_graph(seed, backends.backend_for(device))
    check_without_a_gpu(launches)


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "loops"),
    [
        (70, 5, torch.float32, False),
        (300, 768, torch.bfloat16, False),
        (3, 4096, torch.float32, False),
        (5, 1031, torch.float16, True),
        (3, 8200, torch.bfloat16, True),
    ],
)
def test_norms_and_softmax_of_any_width(device, launches, rows, width, dtype, loops):
    inputs = [leaf(device, *shape, dtype=dtype) for shape in ((rows, width), (width,), (width,))]

    def layers(x, w, b):
        return F.layer_norm(x, w.shape, w, b), x.softmax(-1), x.float().mean()

    def referee(*inputs):  # On a CPU, eager adds a half's gradients up in half precision.
        *results, mean = layers(*(x.float() for x in inputs))
        return *(y.to(dtype) for y in results), mean

    assert_same(on_ort(layers, *inputs, symbolic=True), outcome(referee, inputs))
    assert any("column += " in kernel.source for each in launches for kernel in each.kernels) == loops
    check_without_a_gpu(launches)


def test_indices_of_64_bits(device, launches, monkeypatch):
    monkeypatch.setattr(variant, "_LARGEST_NARROW_COUNT", 0)
    check(lambda x, y: torch.cat([x[:, 3:], -x[:, :3]], 1).softmax(-1) * y, leaf(device, 9, 16), leaf(device, 16))
    assert all("Index = unsigned long long" in kernel.source for each in launches for kernel in each.kernels)
    check_without_a_gpu(launches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_functions_at_special_values(device, launches, dtype):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-3, -20.0, 0.5, 3.0], dtype=dtype, device=device)
    names = [
        "abs",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "tanh",
        "sigmoid",
        "erf",
        "sin",
        "cos",
        "floor",
        "isnan",
        "relu",
    ]

    def every(x):
        y = x.unsqueeze(1)
        return *(getattr(x, name)() for name in names), x.maximum(y), x.minimum(y), x / y, x**y, x < y, (x + y).amax(1)

    for actual, expected in zip(on_ort(every, x)["results"], every(x), strict=True):
        torch.testing.assert_close(actual, expected, equal_nan=True)
    assert launches


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.2, "reduction": "none", "ignore_index": 3}], ids=str)
@pytest.mark.parametrize("classes", [10, 2051])
def test_the_loss(device, classes, settings):
    labels = torch.tensor([0, classes - 1, settings.get("ignore_index", -100), 4], device=device)
    check(lambda x, y: F.cross_entropy(x, y, **settings), leaf(device, 4, classes), labels)


def test_the_loss_holds_no_float32_logits_and_pads_an_odd_vocabulary(device, launches):
    x, weight, labels = leaf(device, 2, 6, 16), leaf(device, 2051, 16), torch.randint(2051, (2, 6), device=device)

    def loss(x, weight, labels):
        with torch.autocast(device.type, torch.bfloat16):
            logits = F.linear(x, weight)
            return F.cross_entropy(logits.float().view(-1, 2051), labels.view(-1)), logits

    actual, *_ = run_on_ort(loss, x, weight, labels)
    assert_same(actual, results_and_gradients(Calls(loss), (x, weight, labels)), TOLERANCES[torch.bfloat16])
    buffers = {(dtype, math.prod(shape)) for each in launches for dtype, shape in each.buffers}
    assert (torch.bfloat16, 12 * 2056) in buffers
    assert not buffers & {(torch.float32, 12 * 2051), (torch.float32, 12 * 2056)}
    check_without_a_gpu(launches)


@pytest.mark.parametrize(
    ("groups", "transposed"),
    [(8, False), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, False), (1, True), (2, False)])],
)
def test_half_precision_images_keep_their_channels_last(device, launches, groups, transposed):
    first = (nn.ConvTranspose2d if transposed else nn.Conv2d)(8, 8, 3, groups=groups)
    net = nn.Sequential(first, nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 16, 1), nn.MaxPool2d(2))
    model = Calls(net).to(device)
    model.register_forward_hook(lambda module, inputs, y: (y.float().square().mean(), y))
    x = torch.randn(12, 8, 10, 10, device=device)  # Enough that a few maxima which flip do not decide either error.
    wrapped = assert_trains_as_eager(model, [[x]], torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert wrapped(x)[1].stride() == model(x)[1].stride()
    side = 12 if transposed else 8
    assert any((torch.bfloat16, [12, side, side, 8]) in each.buffers for each in launches)
    check_without_a_gpu(launches)


def test_a_batch_norm_far_from_zero_keeps_its_variance(device):
    x = (torch.randn(64, 8, 4, 4, device=device) * 4 + 1000).half().requires_grad_()
    check(lambda x: F.batch_norm(x, None, None, x.new_ones(8).float(), training=True), x)


def test_rotary_embeddings_are_one_kernel_each_way(device):
    def rotate(x, cos, sin):
        x = x.view(2, 6, 4, 16).transpose(1, 2)
        return (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin).transpose(1, 2).flatten(2)

    inputs = leaf(device, 2, 6, 64), torch.randn(6, 16, device=device), torch.randn(6, 16, device=device)
    check(rotate, *inputs)
    assert [counts["Launch"] for counts in run_on_ort(rotate, *inputs)[1:]] == [1, 1]


def test_autocast_casts_weights_together_and_saves_one_copy_of_an_input(device, launches):
    def three_layers(x, *weights):
        with torch.autocast(device.type, torch.bfloat16):
            x = x.sin()
            return sum(F.linear(x, weight) for weight in weights)

    inputs = [leaf(device, 5, 8), *(torch.nn.Parameter(leaf(device, 16, 8)) for _ in range(3))]
    assert_same(on_ort(three_layers, *inputs), outcome(three_layers, inputs), TOLERANCES[torch.bfloat16])
    written = Counter(tuple(shape) for each in launches for dtype, shape in each.buffers if dtype == torch.bfloat16)
    assert written[5, 8] == 1
    assert any(each.buffers.count((torch.bfloat16, [16, 8])) == 3 for each in launches)


def test_dropout_draws_its_mask_again_in_backward(device, launches):
    module, x = ORTModule(torch.nn.Dropout(0.3), {"strict": True}), torch.ones(64, 250, device=device).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        torch.manual_seed(1)
        y = module(x)
    assert saved == [1]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (y == 0).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert not torch.equal(module(x), y)
    torch.manual_seed(1)
    assert torch.equal(module(x), y)
    check_without_a_gpu(launches)


@pytest.mark.parametrize("function", [torch.exp, lambda x: F.cross_entropy(x, x.argmin(1))], ids=["exp", "loss"])
def test_a_wrong_kernel_is_found_on_the_first_call(device, monkeypatch, function):
    monkeypatch.setitem(codegen._POINTWISE, "exp", "exp2f({})")
    monkeypatch.setattr(launch, "source_of", codegen.source_of.__wrapped__)
    module, x = ORTModule(Calls(function)), torch.randn(6, 5, device=device)
    with pytest.warns(ORTWarning, match="on its first call, output 0 is off"):
        torch.testing.assert_close(module(x), function(x))
    torch.testing.assert_close(module(x), function(x))


def test_the_comparison_with_torch_is_not_profiled_as_work_of_the_step(device, monkeypatch):
    seen, count = [], sampling.count_calls
    monkeypatch.setattr(sampling, "count_calls", lambda calls, sample: seen.extend(calls) or count(calls, sample))
    module, x = ORTModule(Calls(lambda x: (x @ x).exp()), {"strict": True}), torch.randn(5, 5, device=device)
    torch.testing.assert_close(module(x), (x @ x).exp())
    names = Counter(call.name for call in seen)
    assert names["aten::mm"] and not names["aten::exp"] and not names["aten::linalg_vector_norm"]


def test_a_new_length_compiles_at_most_a_few_variants(device, launches):
    module = ORTModule(Calls(lambda x: x.softmax(1).sum(0)), {"strict": True})
    for length in range(2, 40):
        x = torch.randn(3, length, 1, device=device)
        torch.testing.assert_close(module(x), x.softmax(1).sum(0))
    assert report(module).exports <= 2
    assert 0 < len({kernel.source for each in launches for kernel in each.kernels}) <= 8


@pytest.mark.skipif(HAS_GPU, reason="it tests the simulator")
def test_the_sanitizers_see_a_read_past_the_end(device, launches):
    on_ort(torch.sin, torch.randn(5))
    (each,) = launches
    each.kernels = [replace(kernel, source=kernel.source.replace("in0 + (0u", "in0 + (1u")) for kernel in each.kernels]
    assert "heap-buffer-overflow" in run_sanitized([each.kernels[0].source], [each]).stderr
