"""`ORTModule` stands in for the module that it wraps."""

import collections
import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from capture_kit import Net, Pair, by_dynamo, compiled, mlp, products_in_torch, step, wrapped
from eager_kit import assert_as_eager, steps
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.checkpoint import checkpoint

import ort_strategy
from ort_strategy import DebugOptions, LogLevel, ORTModule, register_symbolic, report, unregister_symbolic
from ort_strategy.errors import ORTWarning

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str


class Model(Net):
    def forward(self, x: torch.Tensor, factor: float = 1.0, *, shift=None):
        return super().forward(x) * factor

    def loss(self, x):
        return self(x).square().mean()

    def checkpointed_loss(self, x):
        return checkpoint(self, x, use_reentrant=False).square().mean()

    def train(self, mode=True):
        self.last_mode = mode
        return super().train(mode)


def test_the_public_surface():
    assert dir(ort_strategy) == [
        *("DebugOptions", "LogLevel", "ORTFabricStrategy", "ORTModule", "ORTStrategy", "ORTWarning", "Options"),
        *("SkipCheck", "UnsupportedError", "fuse_optimizer", "register_autograd_bridge", "register_gradient"),
        *("register_symbolic", "report", "symbolic_override", "unregister_symbolic"),
    ]
    assert {getattr(ort_strategy, name).__module__ for name in ort_strategy.__all__} == {"ort_strategy"}
    assert not hasattr(ort_strategy, "ORTModel")


def test_signature_attributes_and_methods_are_the_modules():
    model = Model(size=3)
    wrapper = ORTModule(model)
    assert wrapper.module is model and ORTModule(wrapper).module is model
    assert inspect.signature(wrapper.forward) == inspect.signature(model.forward)
    assert inspect.signature(wrapper.loss) == inspect.signature(model.loss)
    assert wrapper.first is model.first and "size" in dir(wrapper)
    wrapper.size += 1
    wrapper.extra = nn.Parameter(torch.ones(1))
    assert model.size == 4 and "extra" in dict(model.named_parameters())
    del wrapper.size
    assert not hasattr(model, "size")
    assert wrapper.eval().double() is wrapper
    assert (wrapper.training, model.last_mode, model.first.weight.dtype) == (False, False, torch.float64)
    assert len(ORTModule(mlp())) == 3 and isinstance(ORTModule(mlp())[1], nn.Tanh)


def test_state_dict_keys_are_the_modules_also_inside_a_parent():
    plain, parent = nn.Sequential(Net()), nn.Sequential(ORTModule(Net()))
    assert list(parent.state_dict()) == list(plain.state_dict()) == [name for name, _ in parent.named_parameters()]
    parent.load_state_dict(plain.state_dict())
    torch.testing.assert_close(parent[0].state_dict(), plain[0].state_dict())
    x = torch.randn(5, 4)
    torch.testing.assert_close(step(parent, x), step(plain, x))
    assert report(parent).ort_calls


def test_a_colliding_name_gets_a_warning():
    with pytest.warns(ORTWarning, match="'module'"):
        ORTModule(Net(module=nn.Tanh()))


@pytest.mark.parametrize("method", ["loss", "checkpointed_loss"])
def test_a_method_calls_the_model_on_ort_and_the_original_stays_plain(method):
    pair, x = Pair(Model()), torch.randn(5, 4)

    def gradients(model):
        return torch.autograd.grad(getattr(model, method)(x), list(model.parameters()))

    torch.testing.assert_close(gradients(pair.ort), gradients(pair.eager))
    assert products_in_torch(lambda: gradients(pair.ort)) == 0
    calls = report().ort_calls
    gradients(pair.model)
    assert report().ort_calls == calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate):
    pair, x = Pair(Net(), strict=True), torch.randn(5, 4)
    with torch.no_grad():
        pair.check()
        twin = duplicate(pair.ort)
        twin.last.weight.zero_()
        torch.testing.assert_close(twin(x), twin.last.bias.expand(5, 3))
        pair.check()
    assert report(twin).ort_calls == 1


def test_hooks_on_the_wrapper_fire_once():
    wrapper, seen = ORTModule(Net()), []
    wrapper.register_forward_hook(lambda module, args, output: seen.append(module))
    with torch.no_grad():
        wrapper(torch.randn(5, 4))
    assert (seen, report(wrapper).ort_calls) == ([wrapper], 1)


def test_nested_inputs_and_outputs_keep_their_types():
    class Nested(Net):
        def forward(self, batch, box, packed, nothing=None):
            y = super().forward(batch["points"][0].x + box.value)
            return {"box": Box(y, box.label), "rest": (Point(y.sin(), nothing), [3])}, packed._replace(
                data=packed.data * 2
            )

    pair = Pair(Nested())
    args = {"points": [Point(torch.randn(5, 4), 1)]}, Box(torch.randn(5, 4), "label"), pack_sequence([torch.ones(2, 3)])
    (result, packed), (expected, expected_packed) = pair.ort(*args), pair.eager(*args)
    assert (type(result["box"]), type(result["rest"][0]), type(packed)) == (Box, Point, PackedSequence)
    assert (result["box"].label, result["rest"][0].y, result["rest"][1]) == ("label", None, [3])
    torch.testing.assert_close((result["box"].value, packed.data), (expected["box"].value, expected_packed.data))
    assert pair.report.ort_calls


def test_several_forwards_may_precede_a_backward():
    pair, inputs, results = Pair(Net()), [torch.randn(size, 4) for size in (2, 5, 3)], []
    for model in (pair.ort, pair.eager):
        losses = [model(x).square().mean() for x in inputs]
        results.append(torch.autograd.grad(losses[0] * losses[2], list(model.parameters())))
    torch.testing.assert_close(*results)
    assert pair.report.ort_calls >= 5


def test_modes_of_submodules_and_grad_mode_are_independent():
    pair = Pair(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)))
    with torch.no_grad():
        pair.check()
    for model in pair:
        model[1].eval()
    pair.check()


@pytest.mark.parametrize("wrap", [wrapped, by_dynamo])
def test_a_registration_takes_effect_on_an_exported_model(wrap):
    pair, x = Pair(nn.Sequential(nn.Tanh()), wrap), torch.randn(5, 4)
    pair.check(x)
    register_symbolic("aten::tanh")(lambda g, x: g.op("Sin", x))
    try:
        torch.testing.assert_close(pair.ort(x), x.sin())
    finally:
        unregister_symbolic("aten::tanh")
    pair.check(x)
    assert "registered" in pair.report.graphs[1].cause


def test_debug_options_log_and_save(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ORTMODULE_SAVE_ONNX_PATH", str(tmp_path))
    step(ORTModule(Net(), DebugOptions(LogLevel.INFO, save_onnx=True, onnx_prefix="mine")), torch.randn(5, 4))
    assert "exporting Net: first call" in capsys.readouterr().err
    assert len(list(tmp_path.glob("mine_*.onnx"))) >= 2


class Bessel(torch.autograd.Function):
    """Only its backward falls back."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.special.bessel_j0(grad)


def test_log_level_error_silences_warnings(monkeypatch):
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", "error")
    with warnings.catch_warnings(action="error", category=ORTWarning):
        for between in (lambda self, h: h + torch.special.bessel_j0(h.detach()), lambda self, h: Bessel.apply(h)):
            model = ORTModule(Net(between))
            step(model, torch.randn(5, 4))
            assert report(model).fallbacks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ORTModule(len), "wraps a torch.nn.Module"),
        (lambda: ORTModule(Net(), "strict"), "options must be"),
        (lambda: ORTModule(Net(), debug_options={}), "debug_options must be"),
        (lambda: DebugOptions(save_onnx="yes"), "save_onnx must be a bool"),
        (lambda: report("model"), "takes a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_the_report_is_a_snapshot_of_its_own_model():
    first, second = mlp(), mlp()
    first, second, x = compiled(first), torch.compile(second, backend="ort"), torch.randn(5, 4)
    output, before = first(x), report(first)
    output.sum().backward()
    second(x)
    assert before.ort_nodes < report(first).ort_nodes
    assert 0 < report(second).ort_calls == before.ort_calls < report(first).ort_calls < report().ort_calls
    assert report(mlp()).exports == 0
    assert all(word in str(before) for word in ("100%", "Sequential", "first call"))


PENDING_BACKWARD = """
import torch
from ort_strategy import ORTModule, register_autograd_bridge, report

@register_autograd_bridge
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)

class Model(torch.nn.Linear):
    def forward(self, x):
        return Double.apply(super().forward(x)).tanh()

model = ORTModule(Model(4, 4))
pending = model(torch.ones(2, 4))
assert report(model).ort_calls
"""


def test_the_interpreter_exits_with_a_backward_pending():
    done = subprocess.run([sys.executable, "-c", PENDING_BACKWARD], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Exception" not in done.stderr, done.stderr


@pytest.mark.parametrize("wrap", [ORTModule, lambda model, options: torch.compile(model, backend="ort")])
def test_a_class_that_overrides_its_call(wrap):
    class Scaling(nn.Linear):
        def __call__(self, x):
            return super().__call__(x / 255) + 1

    assert not assert_as_eager(lambda: Scaling(5, 5), wrap=wrap).graph_breaks


def test_a_wrapper_passes_on_new_items_and_a_new_class():
    def script(model):
        model[-1] = nn.Linear(5, 5)
        del model[0]
        return steps(model)

    assert_as_eager(lambda: nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Identity()), script)
    assert_as_eager(lambda: nn.Linear(5, 5), lambda model: steps(nn.utils.parametrizations.weight_norm(model)))
