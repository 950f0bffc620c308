"""A user's `torch.autograd.Function`, traced or run in Python."""

import numpy as np
import pytest
import torch
from capture_kit import Net, Pair, by_dynamo, products_in_torch, step, wrapped
from torch import nn

from ort_strategy import register_autograd_bridge

CALLS = []


@pytest.fixture(autouse=True)
def no_calls():
    CALLS.clear()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 0.5)


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        CALLS.append("forward")
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        CALLS.append("backward")
        return grad * torch.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))


class Several(torch.autograd.Function):
    """Changes its input in place, takes values that are no tensors, and has an output without a gradient."""

    @staticmethod
    def forward(ctx, x, factor, label):
        CALLS.append(label)
        doubled, order = x * 2, x.argmax(-1, keepdim=True).float()
        ctx.factor = factor
        ctx.mark_dirty(x.mul_(factor))
        ctx.mark_non_differentiable(order)
        return x, doubled, order

    @staticmethod
    def backward(ctx, grad, grad_doubled, _):
        CALLS.append("backward")
        return grad * ctx.factor + grad_doubled * 7, None, None


class Sine(nn.Module):
    def forward(self, x):
        return NumpySine.apply(x)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 2)

    def forward(self, x):
        for layer in self.layers:
            x = NumpySine.apply(layer(x))
        return self.head(x)


@pytest.mark.parametrize("wrap", [wrapped, by_dynamo])
@pytest.mark.parametrize(
    "between",
    [lambda self, x: Reverse.apply(x, 0.5), lambda self, x: StraightThrough.apply(x)],
    ids=["reverse", "sign"],
)
def test_a_traceable_function_keeps_its_backward_inside_one_graph(wrap, between):
    pair = Pair(Net(between), wrap)
    pair.check()
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())


def test_a_scheduled_reversal_does_not_export_every_step():
    pair = Pair(Net(lambda self, x: Reverse.apply(x, self.strength)))
    for number in range(5):
        pair.ort.strength = pair.eager.strength = number / 7
        pair.check()
    assert pair.report.exports == 2


@pytest.mark.parametrize(
    ("make", "uses"),
    [
        (lambda: Net(lambda self, x: NumpySine.apply(x)), 1),
        (Looped, 3),
        (lambda: nn.Sequential(nn.Linear(4, 6), Sine(), nn.Linear(6, 2)), 1),
    ],
    ids=["straight", "loop", "sequential"],
)
def test_an_untraceable_function_runs_once_with_the_layers_around_it_on_ort(make, uses):
    pair, exports = Pair(make()), []
    for _ in range(3):
        CALLS.clear()
        pair.check()
        assert (["forward"] * uses + ["backward"] * uses) * 2 == CALLS
        exports.append(pair.report.exports)
    assert exports[0] == exports[-1]
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == 0
    assert all(remark.source.startswith(__file__) for remark in pair.report.graph_breaks)
    assert pair.report.graph_breaks


@pytest.mark.parametrize("wrap", [wrapped, by_dynamo])
def test_several_outputs_plain_arguments_and_marks(wrap):
    if wrap is by_dynamo and torch.__version__ < "2.13":
        pytest.skip("with any backend, torch.compile loses the marks of a Function that it cannot trace as a whole")

    def between(self, hidden):
        changed, doubled, order = Several.apply(hidden + 1, 3.0, "label")
        assert not order.requires_grad
        return changed + doubled * order

    pair = Pair(Net(between), wrap)
    pair.check()
    assert CALLS == ["label", "backward"] * 2


def test_side_effects_without_gradients_do_not_export_every_step():
    pair = Pair(Net(lambda self, x: NumpySine.apply(x)))
    with torch.no_grad():
        for _ in range(6):
            pair.check()
    assert CALLS == ["forward"] * 12
    assert pair.report.exports <= 4


@pytest.mark.parametrize("wrap", [wrapped, by_dynamo])
def test_registering_forces_the_python_route_on_an_exported_model(wrap):
    class Telltale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (2 if torch.compiler.is_compiling() else 3)

        @staticmethod
        def backward(ctx, grad):
            return grad * 5

    pair, x = Pair(Net(lambda self, hidden: Telltale.apply(hidden)), wrap), torch.randn(5, 4)
    assert not torch.allclose(pair.ort(x), pair.eager(x))
    assert register_autograd_bridge(Telltale) is Telltale
    pair.check()
    exports = pair.report.exports
    register_autograd_bridge(Telltale)
    pair.check()
    assert pair.report.exports == exports
    assert any("Telltale is an autograd bridge" in remark.reason for remark in pair.report.graph_breaks)


def test_a_bridge_with_setup_context():
    @register_autograd_bridge
    class Sign(StraightThrough):
        pass

    pair = Pair(Net(lambda self, hidden: Sign.apply(hidden)))
    pair.check()
    assert pair.report.graph_breaks


def test_only_a_function_can_be_a_bridge():
    with pytest.raises(TypeError, match=r"torch\.autograd\.Function"):
        register_autograd_bridge(Reverse.apply)
