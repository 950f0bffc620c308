"""register_symbolic, register_gradient and symbolic_override."""

import pickle
import runpy

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, by_dynamo, step, wrapped
from launching import EXAMPLES
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from ort_strategy import ORTModule, register_gradient, register_symbolic, report, symbolic_override, unregister_symbolic
from ort_strategy.errors import ORTWarning
from ort_strategy.ops import registrations

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    for table in registrations._TABLES.values():
        for op in list(table):
            registrations._set(table, op, None)


HALVED = []


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    HALVED.append(x.shape)
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda ctx, grad: grad / 2)


def halve_in_onnx(g, x):
    return g.op("Mul", x, 0.5)


@pytest.mark.parametrize("wrap", [wrapped, by_dynamo])
def test_registration_takes_effect_on_an_exported_model_and_can_be_undone(wrap):
    pair = Pair(Net(lambda self, h: halve(h)), wrap, in_torch=["tests.halve"])
    with pytest.warns(ORTWarning, match="tests.halve"):
        pair.check()

    def runs_in_torch():
        HALVED.clear()
        pair.check()
        return len(HALVED) > 1  # The eager copy calls it once in any case.

    assert runs_in_torch()
    register_symbolic(halve)(halve_in_onnx)
    pair.check()
    assert not runs_in_torch()
    register_symbolic("tests::halve")(halve_in_onnx)
    pair.check()
    assert pair.report.exports == 2
    unregister_symbolic(torch.ops.tests.halve)
    with pytest.warns(ORTWarning, match="tests.halve"):
        pair.check()
    assert runs_in_torch()


@pytest.mark.parametrize(
    ("op", "function"), [(aten.gelu, F.gelu), (aten.selu, F.selu)], ids=["with a built-in symbolic", "composite"]
)
def test_a_symbolic_for_an_aten_operator_is_the_one_used(op, function):
    register_symbolic(op)(lambda g, x, **_: x * 3)
    model = Net(lambda self, h: function(h))
    x = torch.randn(5, 4)
    torch.testing.assert_close(ORTModule(model)(x), model.last(model.first(x).tanh() * 3))


def test_a_def_that_runs_again_changes_nothing():
    def setup(factor):
        register_symbolic(halve)(lambda g, x: x * factor)
        return registrations.revision()

    assert setup(0.5) == setup(0.5) != setup(0.25)


def test_a_def_that_runs_again_with_another_keyword_default_is_registered():
    def setup(factor):
        register_symbolic(halve)(lambda g, x, *, factor=factor: x * factor)
        return registrations.revision()

    assert setup(0.5) == setup(0.5) != setup(0.25)


def test_a_def_that_runs_again_may_call_one_that_follows_it():
    def setup():
        register_symbolic(halve)(lambda g, x: later(x))

        def later(x):
            return x * 0.5

        return registrations.revision()

    assert setup() < setup()


@pytest.mark.parametrize(("op", "error"), [("aten::no_such", ValueError), (torch.sin, TypeError)])
def test_what_is_not_an_operator_is_refused(op, error):
    with pytest.raises(error, match="aten::gelu"):
        register_symbolic(op)


def test_a_symbolic_that_onnx_runtime_refuses_falls_back_alone():
    register_symbolic(halve)(lambda g, x: g.op("NoSuchOperator", x))
    pair = Pair(Net(lambda self, h: halve(h)), in_torch=["tests.halve"])
    with pytest.warns(ORTWarning, match="NoSuchOperator"):
        pair.check()
    assert [fallback.op for fallback in pair.report.fallbacks] == ["tests.halve.default"]


def test_registrations_travel_in_a_pickle():
    register_symbolic(halve)(halve_in_onnx)
    register_gradient(aten.round)(lambda grad, x: grad)
    entries = pickle.loads(pickle.dumps(registrations.registrations()))
    stored = pickle.dumps(ORTModule(nn.Linear(2, 2)))
    unregister_symbolic(halve)
    pickle.loads(stored)
    assert registrations.symbolic_for(torch.ops.tests.halve.default) is halve_in_onnx
    registrations._gradients.clear()
    with pytest.warns(ORTWarning, match=r"gradient registered for aten.round.* did not reach"):
        registrations.restore(entries)


def test_a_registered_gradient_is_used_in_exports_only():
    register_gradient(aten.round.default)(lambda grad, x: grad)
    model = Net(lambda self, h: (h * 4).round())
    straight_through = Net(lambda self, h: h * 4 + ((h * 4).round() - h * 4).detach())
    straight_through.load_state_dict(model.state_dict())
    x, ort = torch.randn(5, 4), ORTModule(model)
    torch.testing.assert_close(step(ort, x), step(straight_through, x))
    assert report(ort).ort_calls
    step(model, x)
    assert not model.first.weight.grad.any()


def mix_in_onnx(g, tensors, *, gain):
    (a, b), c = tensors
    return g.op("Mul", g.op("Sum", a, b, c), gain), a - c


@symbolic_override(mix_in_onnx)
def mix(tensors, *, gain):
    (a, b), c = tensors
    return halve(a + b + c) * 2 * gain, a - c


@symbolic_override(lambda g, packed: packed._replace(data=g.op("Mul", packed.data, 0.5)))
def halve_packed(packed):
    return PackedSequence(halve(packed.data), *packed[1:])


@symbolic_override(lambda g, x, gain: g.op("Mul", x, 0.5))
class HalveAndReverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return halve(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.gain * grad, None


# `halve` has no symbolic, so under `strict` these pass only if the subgraph replaces it.
@pytest.mark.parametrize(
    "between",
    [
        lambda self, h: torch.mul(*mix([[h, h.sin()], h.cos()], gain=0.25)),
        lambda self, h: HalveAndReverse.apply(h, 3.0),
    ],
    ids=["nested lists", "autograd.Function"],
)
def test_symbolic_override(between):
    pair = Pair(Net(between), strict=True)
    pair.check()
    assert pair.report.exports == 1


def test_symbolic_override_takes_a_packed_sequence():
    class Model(nn.Linear):
        def forward(self, packed):
            return halve_packed(PackedSequence(super().forward(packed.data), *packed[1:])).data

    pair = Pair(Model(4, 3), strict=True)
    pair.check(pack_sequence([torch.randn(3, 4), torch.randn(2, 4)]))
    assert pair.report.exports == 1


def test_nothing_leaks_into_torchs_onnx_export():
    register_symbolic(aten.selu)(lambda g, x: x * 3)
    doubled = symbolic_override(lambda g, x: x * 5)(lambda x: x * 2)
    model = Net(lambda self, h: F.selu(doubled(h)))
    x = torch.randn(5, 4)
    assert not torch.allclose(ORTModule(model)(x), model(x))
    program = torch.onnx.export(model.eval(), (x,), dynamo=True, verbose=False)
    assert {node.domain for node in program.model.graph} == {""}
    torch.testing.assert_close(program(x)[0], model(x))


def test_the_example_trains(capsys):
    runpy.run_path(str(EXAMPLES / "custom_operator.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < losses[0] / 50
    assert any("(100%)" in line for line in lines)
