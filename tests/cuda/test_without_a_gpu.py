"""What is decided for a GPU. Where a graph has to run, the CPU provider runs it with the settings for CUDA."""

import dataclasses
import warnings

import onnx
import pytest
import torch
from capture_kit import Net, Pair, products_in_torch, step
from torch import nn

from ort_strategy import ORTModule, UnsupportedError, register_symbolic, report, unregister_symbolic
from ort_strategy.compiler import fallbacks, placement
from ort_strategy.errors import ORTWarning
from ort_strategy.ir import Node, OnnxOp
from ort_strategy.runtime import providers, target
from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.ops import KeptInTorch

GPU = torch.device("cuda", 1)
TANH, TANH_BACKWARD = torch.ops.aten.tanh.default, torch.ops.aten.tanh_backward.default


@pytest.fixture
def cuda_target(monkeypatch):
    monkeypatch.setattr(target, "cuda_obstacle", lambda index: None)
    return Target.of(GPU)


@pytest.fixture
def as_on_cuda(cuda_target, monkeypatch):
    on_cpu = dataclasses.replace(cuda_target, device=torch.device("cpu"), provider=providers.CPU)
    monkeypatch.setattr(Target, "of", lambda device: on_cpu)


@pytest.fixture
def wrong_symbolic():
    yield lambda op, symbolic: register_symbolic(op)(symbolic)
    for op in (TANH, TANH_BACKWARD):
        unregister_symbolic(op)


def test_a_gpu_gets_no_cpu_kernels(cuda_target):
    assert (cuda_target.device, cuda_target.provider, cuda_target.kernels) == (GPU, providers.CUDA, None)


def test_tf32_follows_torch(cuda_target):
    assert not cuda_target.tf32
    try:
        torch.set_float32_matmul_precision("high")
        assert Target.of(GPU).tf32
        torch.backends.cudnn.allow_tf32 = False
        assert not Target.of(GPU).tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True


def test_unchecked_indexing_stays_in_torch(cuda_target):
    with pytest.raises(KeptInTorch, match="indices"):
        placement.check_kernels([Node(OnnxOp("Gather"), (), {}, ())], cuda_target)


def test_an_onnx_runtime_without_cuda_gives_the_cure(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.CPU])
    monkeypatch.setattr(target, "cuda_obstacle", providers.cuda_obstacle.__wrapped__)
    with pytest.raises(UnsupportedError, match=r"pip uninstall -y onnxruntime\S* && pip install onnxruntime-gpu$"):
        Target.of(GPU)


def test_a_device_without_a_provider_trains_in_torch_with_one_warning():
    fallbacks._warn_once.cache_clear()
    model, x = ORTModule(Net().to("meta")), torch.empty(5, 4, device="meta")
    with pytest.warns(ORTWarning, match="no provider for meta tensors. Move the model") as caught:
        model(x).sum().backward()
        with torch.no_grad():
            model.eval()(x)
    assert [warning.category for warning in caught].count(ORTWarning) == 1
    assert model.module.first.weight.grad.shape == (8, 4)
    assert (report(model).exports, report(model).ort_calls) == (2, 0)
    with pytest.raises(UnsupportedError, match=r"strict is set.*meta"):
        ORTModule(Net().to("meta"), {"strict": True})(x)


def test_only_the_first_call_is_compared_and_it_has_its_effects_once(as_on_cuda):
    pair = Pair(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3)), strict=True)
    x, results = torch.randn(5, 4), []
    for model in (pair.ort, pair.eager):
        torch.manual_seed(0)
        results.append([step(model, x), step(model, x), torch.rand(1), list(model.buffers())])
    torch.testing.assert_close(*results)
    assert products_in_torch(lambda: step(pair.ort, x)) == 0


@pytest.mark.parametrize(
    ("op", "symbolic", "products"),
    [
        (TANH, lambda g, x: x.tanh() * 1.01, 2),
        (TANH, lambda g, x: x.tanh() / 0, 2),
        (TANH, lambda g, x: g.op("Reshape", x, [7, 11]), 2),
        (TANH_BACKWARD, lambda g, grad, y: grad, 3),
    ],
    ids=["a percent off", "infinite", "failing", "in backward"],
)
def test_a_graph_that_differs_is_left_in_torch(as_on_cuda, wrong_symbolic, op, symbolic, products):
    wrong_symbolic(op, symbolic)
    pair = Pair(Net())
    with pytest.warns(ORTWarning, match="on its first call"):
        pair.check()
    pair.check()
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == products
    assert "on its first call" in pair.report.fallbacks[0].reason


def test_a_difference_is_an_error_under_strict(as_on_cuda, wrong_symbolic):
    wrong_symbolic(TANH, lambda g, x: x)
    with pytest.raises(UnsupportedError, match="on its first call"):
        ORTModule(Net(), {"strict": True})(torch.randn(5, 4))


def test_half_precision_products_stay_half(as_on_cuda, tmp_path):
    pair = Pair(Net(lambda self, h: nn.functional.gelu(h).softmax(-1)).half(), strict=True, save_onnx=tmp_path)
    x = torch.randn(5, 4).half()
    with warnings.catch_warnings(action="error", category=ORTWarning):
        torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x), rtol=5e-3, atol=1e-3)
    graphs = [onnx.shape_inference.infer_shapes(onnx.load(file)).graph for file in tmp_path.iterdir()]
    dtypes = []
    for graph in graphs:
        known = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
        dtypes += [known[node.output[0]] for node in graph.node if node.op_type == "Gemm"]
    assert dtypes == [onnx.TensorProto.FLOAT16] * 5


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_the_comparison_passes_right_graphs_of_real_models(as_on_cuda, family, autocast):
    from tiny_language_models import tiny_model, token_batches

    model = ORTModule(tiny_model(family, dropout=0.1))
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = model(**next(iter(token_batches()))).loss
    loss.backward()
    assert report(model).ort_calls
    assert [fallback.reason for fallback in report(model).fallbacks if not fallback.deliberate] == []
