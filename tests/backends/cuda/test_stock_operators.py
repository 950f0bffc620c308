"""Users' symbolics on a GPU. Without one, the CPU provider runs their stock operators in place of the CUDA provider."""

import pytest
import torch
from capture_kit import Net, Pair, step
from gpu_kit import HAS_GPU, distance
from kernel_use import Calls, matches_eager
from torch import nn

from ort_strategy import ORTModule, UnsupportedError, register_symbolic, report, unregister_symbolic
from ort_strategy.backends.onnx.cuda_provider import CUDA, CudaProvider
from ort_strategy.errors import ORTWarning
from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.runtime.providers import Prepared, Provider

TANH, TANH_BACKWARD = torch.ops.aten.tanh.default, torch.ops.aten.tanh_backward.default
LACKS_STOCK = HAS_GPU and CUDA not in onnxruntime.get_available_providers()
needs_stock = pytest.mark.skipif(LACKS_STOCK, reason="needs onnxruntime-gpu")


@pytest.fixture
def symbolic():
    yield lambda op, function: register_symbolic(op)(function)
    for op in (TANH, TANH_BACKWARD):
        unregister_symbolic(op)


def test_arithmetic_constants_and_products_need_no_stock_provider(device, symbolic):
    symbolic(TANH, lambda g, x: (x @ g.constant(torch.eye(4))).tanh())
    forward, _ = matches_eager(torch.tanh, torch.randn(5, 4, device=device, requires_grad=True))
    assert set(forward) == {"Arguments", "Aten", "Launch", "Results"}


@needs_stock
def test_a_stock_operator_gets_a_session_of_its_own(device, symbolic):
    symbolic(TANH, lambda g, x: g.op("Tanh", x))
    forward, _ = matches_eager(lambda x: (x @ x.t()).tanh() * 2, torch.randn(5, 4, device=device, requires_grad=True))
    assert (forward["Tanh"], forward["Results"]) == (1, 2)


def test_without_a_stock_provider_the_operator_is_torchs_and_the_warning_gives_the_cure(device, symbolic, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(Provider, "obstacle", lambda self: CudaProvider(7, False, False).obstacle())
    symbolic(TANH, lambda g, x: g.op("Softsign", x))
    with pytest.warns(ORTWarning, match=r"pip uninstall -y onnxruntime\S* && pip install onnxruntime-gpu"):
        Pair(Net().to(device), in_torch=["aten.tanh"]).check(torch.randn(5, 4, device=device))


@needs_stock
def test_only_the_first_call_is_compared_and_it_has_its_effects_once(device, symbolic):
    symbolic(TANH, lambda g, x: g.op("Tanh", x))
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh())
    pair, x, results = Pair(layers.to(device), strict=True, torch_rng=True), torch.randn(5, 4, device=device), []
    for model in (pair.ort, pair.eager):
        torch.manual_seed(0)
        results.append([step(model, x), step(model, x), torch.rand(1, device=device), list(model.buffers())])
    torch.testing.assert_close(*results)
    with torch.profiler.profile() as profile:
        step(pair.ort, x)
    assert "aten::tanh" not in {event.name for event in profile.events()}


@needs_stock
@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        (TANH, lambda g, x: g.op("Tanh", x, shape=x.shape) * 1.01),
        (TANH, lambda g, x: g.op("Tanh", x, shape=x.shape) / 0),
        (TANH, lambda g, x: g.op("Reshape", x, [7, 11])),
        (TANH_BACKWARD, lambda g, grad, y: g.op("Identity", grad)),
    ],
    ids=["a percent off", "infinite", "failing", "in backward"],
)
def test_a_graph_that_differs_is_left_to_torchs_kernels(device, symbolic, op, wrong):
    symbolic(op, wrong)
    pair, x = Pair(Net().to(device)), torch.randn(5, 4, device=device)
    with pytest.warns(ORTWarning, match="on its first call"):
        torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x))
    torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x))
    assert any("on its first call" in fallback.reason for fallback in pair.report.fallbacks)


@needs_stock
@pytest.mark.parametrize("op", [TANH, TANH_BACKWARD], ids=["forward", "backward"])
def test_a_graph_that_differs_draws_its_numbers_once(device, symbolic, op):
    symbolic(op, lambda g, x, *_: g.op("Neg", x))
    layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Tanh())
    pair, x, results = Pair(layers.to(device), torch_rng=True), torch.randn(5, 4, device=device), []
    with pytest.warns(ORTWarning, match="on its first call"):
        for model in (pair.ort, pair.eager):
            torch.manual_seed(0)
            results.append([step(model, x), torch.rand(1, device=device)])
    torch.testing.assert_close(*results)


def test_rounding_that_a_network_amplifies_is_no_difference(device, symbolic):
    def chaotic(x):
        for _ in range(12):
            x = (x.tanh() * 9).sin()
        return x

    symbolic(TANH, lambda g, x: x.tanh() * (1 + 2**-23))
    module, x = ORTModule(Calls(chaotic), {"strict": True}), torch.randn(50, 40, device=device)
    assert distance(module(x), chaotic(x)) > 1e-3
    assert report(module).ort_calls == 1


@needs_stock
def test_a_difference_is_an_error_under_strict(device, symbolic):
    symbolic(TANH, lambda g, x: g.op("Neg", x))
    with pytest.raises(UnsupportedError, match="on its first call"):
        ORTModule(Net().to(device), {"strict": True})(torch.randn(5, 4, device=device))


@needs_stock
def test_a_tensor_with_more_elements_than_a_stock_kernel_counts_is_refused(device, symbolic, monkeypatch):
    for provider in (Provider, CudaProvider):
        monkeypatch.setattr(provider, "most_elements", 50)
    symbolic(TANH, lambda g, x: g.op("Tanh", x))
    pair = Pair(Net().to(device), strict=True)
    pair.check(torch.randn(6, 4, device=device))
    with pytest.raises(UnsupportedError, match="56 elements"):
        pair.ort(torch.randn(7, 4, device=device))


def test_tf32_follows_torch():
    assert not CudaProvider.as_torch_is_set(0).tf32
    try:
        torch.set_float32_matmul_precision("high")
        assert CudaProvider.as_torch_is_set(0).tf32
        torch.backends.cudnn.allow_tf32 = False
        assert not CudaProvider.as_torch_is_set(0).tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("deterministic", [False, True])
def test_determinism_follows_torch(deterministic):
    options = onnxruntime.SessionOptions()
    torch.use_deterministic_algorithms(deterministic)
    try:
        CudaProvider.as_torch_is_set(0).configure(Prepared(b""), options)
    finally:
        torch.use_deterministic_algorithms(False)
    assert options.use_deterministic_compute == deterministic
