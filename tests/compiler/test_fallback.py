"""What happens to operators and graphs that ONNX Runtime cannot run."""

import inspect
import re
import warnings
import zipfile

import onnx
import pytest
import torch
from capture_kit import Net, Pair, assert_on_ort, products_in_torch, step
from graph_kit import Compiled, assert_same, outcome
from kernel_use import needs_kernels

from ort_strategy import ORTModule, UnsupportedError, report
from ort_strategy.diagnostics import fallbacks
from ort_strategy.errors import ORTWarning
from ort_strategy.runtime.session import Session


def spectrum(self, hidden):
    return torch.fft.fft(hidden).abs()


def test_only_the_operator_falls_back_with_one_warning():
    on_complex_numbers = ["aten._fft", "aten.abs", "aten.sgn", "aten.mul", "aten.view_as_real"]
    pair = Pair(Net(spectrum), in_torch=on_complex_numbers)
    with pytest.warns(ORTWarning) as caught:
        pair.check()
    assert len([warning for warning in caught if "run in torch" in str(warning.message)]) == 1
    fallback = next(fallback for fallback in pair.report.fallbacks if "fft" in fallback.op)
    assert fallback.source == f"{__file__}:{inspect.getsourcelines(spectrum)[1] + 1}"
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == 0


def test_strict_names_the_operator_the_reason_and_the_line():
    with pytest.raises(UnsupportedError, match=r"aten\._fft_r2c\.default: .+ \(.*test_fallback\.py:\d+\)") as raised:
        ORTModule(Net(spectrum), {"strict": True})(torch.randn(5, 4))
    assert set(re.findall(r"aten\.(\w+)", str(raised.value))) == {"_fft_r2c", "abs"}


def test_random_operators_stay_in_torch_on_purpose_and_draw_as_in_eager():
    pair = Pair(Net(lambda self, h: h * torch.rand_like(h) + torch.randn(8)), strict=True)
    x, results = torch.randn(5, 4), []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "These run in torch")
        for model in (pair.ort, pair.eager):
            torch.manual_seed(0)
            results.append(step(model, x))
    torch.testing.assert_close(*results)
    assert len(pair.report.fallbacks) == 2
    assert pair.report.ort_calls


def test_a_graph_that_onnx_runtime_refuses_runs_in_torch(monkeypatch):
    def refuse(model, *settings):
        if b"Gemm" in model.serialised or b"Product" in model.serialised:
            raise UnsupportedError("ONNX Runtime refuses it: out of order")
        return Session(model, *settings)

    monkeypatch.setattr("ort_strategy.backends.onnx.model.Session", refuse)
    pair = Pair(Net(lambda self, h: torch.nn.functional.dropout(h, 0.5)))
    x = torch.randn(50, 4)
    with pytest.warns(ORTWarning, match="out of order"):
        (output,), gradients = step(pair.ort, x)
    assert products_in_torch(lambda: pair.ort(x)) == 2
    # The loss is a square, so this holds for the last layer only if backward used forward's mask.
    last = pair.model.last
    torch.testing.assert_close(
        (last.weight * gradients[2]).sum() + (last.bias * gradients[3]).sum(), 2 * output.square().mean()
    )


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


@needs_kernels
@pytest.mark.filterwarnings("ignore:These run in torch")
def test_an_operator_with_no_symbolic_is_called_from_inside_the_session():
    pair = Pair(Net(lambda self, h: (h + 2).lgamma().cummax(1).values), in_torch=["aten.lgamma", "aten.di", "aten.cum"])
    pair.check()
    assert pair.report.ort_calls == 2
    assert {"aten.lgamma.default", "aten.cummax.default"} <= {each.op for each in pair.report.fallbacks}
    assert pair.report.torch_nodes == 3


@pytest.mark.filterwarnings("ignore:These run in torch")
@pytest.mark.parametrize("arrange", [lambda x: x, torch.t, lambda x: x.t().contiguous(), lambda x: x[1:, 1:]])
@pytest.mark.parametrize("inside", [False, True])
def test_an_operator_whose_meaning_follows_its_strides_gets_eagers(arrange, inside):
    """A determinant saves the factors of the matrix or of its transpose, whichever is stored by columns."""
    x = (torch.randn(5, 5) + 4 * torch.eye(5)).requires_grad_()
    function = (lambda x: arrange(x * 2).logdet()) if inside else (lambda x: x.logdet() * 2)
    inputs = [x if inside else arrange(x).detach().requires_grad_()]
    calls = report().ort_calls
    assert_same(outcome(Compiled(function, inputs), inputs), outcome(function, inputs))
    assert report().ort_calls > calls


def test_sizes_that_depend_on_data():
    pair = Pair(Net(lambda self, h: h[h.sum(1) > 0].cos()))
    pair.ort = torch.compile(pair.model, backend="ort", fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ORTWarning)
        for _ in range(3):
            pair.check(torch.randn(30, 4))
    assert pair.report.exports == 1


@pytest.mark.parametrize("name", ["graphs", "graphs.zip"])
def test_save_onnx_writes_valid_graphs_with_the_modules_names(tmp_path, name):
    Pair(Net(), save_onnx=tmp_path / name).check()
    folder = zipfile.Path(tmp_path / name) if name.endswith(".zip") else tmp_path / name
    models = {path.name.rpartition("_")[2]: onnx.load_from_string(path.read_bytes()) for path in folder.iterdir()}
    assert set(models) == {"forward.onnx", "backward.onnx"}
    for model in models.values():
        onnx.checker.check_model(model)
        assert {"first", "last"} <= {node.name.partition("/")[0] for node in model.graph.node}


def test_save_onnx_says_where_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    model = ORTModule(Net(), {"save_onnx": tmp_path / "file" / "graphs"})
    with pytest.raises(Exception, match="save_onnx cannot write to"):
        model(torch.randn(5, 4))
    (tmp_path / "file").unlink()
    model(torch.randn(5, 4))
    assert_on_ort(model)


def test_save_ir_writes_the_graphs_after_each_pass_even_if_they_are_cached(tmp_path):
    Pair(Net()).check()
    Pair(Net(), save_ir=tmp_path).check()
    texts = {re.sub(r"graph_\d+_\d+_", "", file.stem): file.read_text() for file in sorted(tmp_path.iterdir())}
    stages = ["joint_trace", "forward_partition", "forward_lower", "backward_specialise", "backward_lower"]
    assert [name for name in texts if name in stages] == stages
    assert "aten.tanh_backward.default(" in texts["joint_trace"]
    assert "= tanh(" in texts["forward_lower"] and "aten.tanh" not in texts["forward_lower"]
