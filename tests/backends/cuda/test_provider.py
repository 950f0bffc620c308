"""The provider's values, its calls of torch, and its errors."""

import gc
import threading
import weakref
from unittest import mock

import onnx
import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, step
from gpu_kit import HAS_GPU, leaf
from kernel_use import Calls, matches_eager, running_on_ort
from torch import nn

from ort_strategy import ORTModule, UnsupportedError, backends, report
from ort_strategy.backends import cuda
from ort_strategy.backends.aten import calls
from ort_strategy.backends.cuda import nvrtc, provider
from ort_strategy.errors import ORTWarning
from ort_strategy.runtime.session import Session
from ort_strategy.runtime.sketches import Sketch


@torch.library.custom_op("provider_tests::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    probe.on_call()
    return x.clone()


probe.register_fake(torch.empty_like)
probe.register_autograd(lambda ctx, grad: probe(grad))


def test_products_and_convolutions_are_called_with_no_python(device, monkeypatch):
    pair = Pair(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(12, 3), nn.GELU()).to(device), strict=True)
    monkeypatch.setattr(calls.TorchCall, "__call__", None)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pair.check(torch.randn(6, 2, 5, device=device))
    assert {"aten.convolution.default", "aten.addmm.default"} <= {each.op for each in pair.report.fallbacks}


def test_an_overload_is_called_with_no_python(device, monkeypatch):
    inputs = torch.randint(9, (2, 6), device=device).unbind()
    monkeypatch.setattr(calls.TorchCall, "__call__", None)
    forward, _ = matches_eager(lambda x, y: x * y, *inputs)
    assert forward["Aten"] == 1


def test_operators_of_any_kind_stay_in_one_session(device):
    def mixed(x, index):
        spectrum = torch.fft.rfft(x.double()).abs().float()
        return spectrum.sort(1).values[index].tanh().cumsum(0) + (index * 2 + 1).sum()

    module = ORTModule(Calls(mixed))
    inputs = leaf(device, 4, 6), torch.tensor([3, 0, 0], device=device)
    with pytest.warns(ORTWarning, match="_fft_r2c"):
        actual = module(*inputs)
    expected = mixed(*inputs)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), inputs[0])) for y in (actual, expected)])
    assert report(module).ort_calls == 2


def test_an_operator_that_is_kept_in_torch_may_have_any_dtype(device):
    """Flash attention has a result in uint64."""
    x = torch.arange(6, device=device).view(torch.uint64)
    module = ORTModule(Calls(lambda x, y: (x.as_strided([2], [2]), y.sin())), {"strict": True})
    assert module(x, torch.randn(3, device=device))[0].tolist() == [0, 2]
    assert report(module).ort_calls == 1


def test_a_size_that_depends_on_data_ends_a_session(device):
    module = ORTModule(Calls(lambda x: (x.sin()[x > 0] * 2).sum()), {"strict": True})
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (leaf(device, 9), -leaf(device, 9).abs()):
            torch.testing.assert_close(module(x), (x.sin()[x > 0] * 2).sum())
    assert report(module).ort_calls == 4


@pytest.mark.parametrize(
    "arrange",
    [lambda x: x[:, ::2], lambda x: x.t(), lambda x: x.flatten()[1:17], lambda x: x[:1].expand(5, 8), torch._neg_view],
    ids=["gaps", "transposed", "misaligned", "broadcast", "negated"],
)
def test_a_kernel_reads_inputs_however_they_are_stored(device, arrange):
    x = arrange(torch.randn(8, 8, device=device))
    module = running_on_ort(lambda x: x.sin() + 1, x)
    torch.testing.assert_close(module(x), x.sin() + 1)


def test_results_are_tensors_of_torchs_own(device):
    y = running_on_ort(torch.sin, x := torch.randn(4, device=device))(x)
    assert y.resize_(100)[:4].tolist() == pytest.approx(x.sin().tolist())


@pytest.mark.filterwarnings("ignore:These run in torch")
def test_backward_frees_each_activation_after_its_last_use(device):
    saved, alive = [], []
    probe.on_call = lambda: alive.append([ref() is not None for ref in saved])
    module = ORTModule(Calls(lambda x, w: (probe(x @ w) @ w @ w).sum()))
    x, w = leaf(device, 4, 4), nn.Parameter(leaf(device, 4, 4))

    def pack(tensor):
        if tensor is not x and tensor is not w:
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    module(x, w).backward()  # The first call keeps them, to compare with torch.
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = module(x, w)
    loss.backward()
    assert alive[-1] == [False, False]
    assert report(module).ort_calls == 4


def test_the_first_call_never_holds_the_outputs_of_both_runs(device, monkeypatch):
    outputs, alive, sketch, run = [], [], Sketch.of, Session.run
    monkeypatch.setattr(Sketch, "of", lambda x: outputs.append(weakref.ref(x.untyped_storage())) or sketch(x))
    monkeypatch.setattr(Session, "run", lambda *args: alive.append([x() is not None for x in outputs]) or run(*args))
    ORTModule(Calls(lambda x: (x.sin(), x.cos())), {"strict": True})(torch.randn(5, device=device))
    assert alive == [[False, False]]


@pytest.mark.filterwarnings("ignore:These run in torch")
@pytest.mark.parametrize("error", [ValueError("mine"), torch.OutOfMemoryError("full"), KeyboardInterrupt()], ids=repr)
def test_an_operators_error_is_raised_as_it_is_and_the_next_step_works(device, error):
    def fail():
        raise error

    probe.on_call = lambda: None
    pair, x = Pair(Net(lambda self, h: probe(h)).to(device), in_torch=["provider_tests"]), leaf(device, 5, 4)
    pair.check(x)
    probe.on_call = fail
    with pytest.raises(type(error)) as caught:
        pair.ort(x)
    assert caught.value is error
    probe.on_call = lambda: None
    pair.check(x)


@pytest.mark.skipif(HAS_GPU, reason="a failed assertion ends a GPU's context, so test_on_a_gpu.py takes a process")
def test_a_bad_index_is_torchs_error(device):
    table, index = leaf(device, 5, 3), torch.tensor([1, 2], device=device)
    with pytest.raises(IndexError, match="index out of range in self"):
        running_on_ort(lambda table, index: F.embedding(index, table).sin(), table, index)(table, index + 4)
    with pytest.raises(IndexError, match="Target 6 is out of bounds"):
        running_on_ort(lambda x, y: F.cross_entropy(x.t(), y), table[:, :2], index)(table[:, :2], index * 3)


def test_running_out_of_memory_in_a_kernel_is_torchs_error_and_the_next_step_works(device):
    def outer(x):
        return (x[:, None, None] * x[:, None] * x).sin()

    small = torch.randn(5, device=device)
    module = running_on_ort(outer, small)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        module(torch.randn(2**17, device=device))
    torch.testing.assert_close(module(small), outer(small))


def test_threads_share_a_session(device):
    pair, outcomes = Pair(Net().to(device), strict=True), {}
    pair.check(torch.randn(5, 4, device=device))

    def run(rows):
        x = torch.randn(rows, 4, device=device)
        outcomes[rows] = all(torch.allclose(pair.ort(x), pair.eager(x), atol=1e-6) for _ in range(20))

    threads = [threading.Thread(target=run, args=(rows,)) for rows in (3, 4, 7)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert outcomes == {3: True, 4: True, 7: True}


def test_a_step_leaves_no_tensor_behind(device):
    pair, x = Pair(Net().to(device), strict=True), torch.randn(5, 4, device=device)
    pair.check(x)
    gc.disable()
    try:
        x = x.clone()
        kept = [weakref.ref(each.untyped_storage()) for each in (x, *step(pair.ort, x)[0])]
        del x
        assert [ref() for ref in kept] == [None, None]
    finally:
        gc.enable()


def test_without_nvrtc_only_the_fusions_are_lost_with_one_warning(device, monkeypatch, recwarn):
    cuda._warn_once_of_unfused.cache_clear()
    gpu = type(backends.backend_for(device).gpu)
    monkeypatch.setattr(gpu, "obstacle_to_kernels", lambda self: nvrtc.obstacle.__wrapped__(self.architecture))
    monkeypatch.setattr(nvrtc, "compile_kernel", mock.Mock(side_effect=OSError("it is missing")))
    labels = torch.tensor([0, 2, 1], device=device)
    for activation in (F.gelu, lambda x: F.dropout(x, 0.5)):
        counts = matches_eager(lambda x, f=activation: F.cross_entropy(f(x @ x.t()), labels), leaf(device, 3, 4))
        assert all(part["Aten"] and not part["Launch"] and part["Results"] == 1 for part in counts)
    (warning,) = [str(each.message) for each in recwarn if each.category is ORTWarning]
    assert "NVRTC cannot be used (it is missing)" in warning and "pip install" in warning


def test_without_the_provider_the_error_gives_the_cure(device, monkeypatch):
    monkeypatch.setattr(provider, "installed_library", lambda name: None)
    monkeypatch.setattr(provider, "_registered", provider._registered.__wrapped__)
    with pytest.raises(UnsupportedError, match=r"not built.*reinstall"):
        ORTModule(Net().to(device), {"strict": True})(torch.randn(5, 4, device=device))


def test_saved_models_pass_the_checker(device, tmp_path):
    Pair(Net().to(device), save_onnx=tmp_path).check(torch.randn(5, 4, device=device))
    models = [onnx.load(file) for file in tmp_path.iterdir()]
    assert len(models) == 2
    for model in models:
        onnx.checker.check_model(model)
