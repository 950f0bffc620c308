"""A custom backward or a hook sees Python's state as it is in backward."""

import sys
import types

import pytest
import torch
from eager_kit import Body, assert_as_eager, rows, steps

from ort_strategy import ORTModule, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::ort_strategy.ORTWarning")


strength = 1.0


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.read(), None


@pytest.mark.parametrize("by", ["function", "hook"])
@pytest.mark.parametrize("place", ["global", "class", "module", "dict"])
def test_a_setting_that_changes_between_forward_and_backward(place, by):
    def forward(self, x):
        read = {
            "global": lambda: strength,
            "class": lambda: Reversal.strength,
            "module": lambda: self.strength,
            "dict": lambda: self.settings.get("strength"),
        }[place]
        hidden = self.first(x) * self.strength
        if by == "function":
            return self.second(Reversal.apply(hidden, read))
        hidden.register_hook(lambda gradient: gradient * read())
        return self.second(hidden)

    def script(model):
        def set_to(value):
            global strength
            strength = Reversal.strength = model.strength = model.settings["strength"] = value

        set_to(1.0)
        loss = model(rows()).sum()
        set_to(0.3)
        loss.backward()

    assert_as_eager(lambda: Body(forward, settings={}), script)


STRENGTH = 2.0


@pytest.mark.parametrize("owner", ["the script", "a library"])
def test_a_steady_global_ends_no_graph_and_backward_raises_if_it_has_changed(owner, monkeypatch):
    module, name = sys.modules[__name__], "STRENGTH"
    read = lambda: STRENGTH  # noqa: E731
    if owner == "a library":
        module, name = types.ModuleType("some_library"), "_level"
        exec(compile("_level = 2.0; read = lambda: _level", "/site-packages/some_library.py", "exec"), vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        read = module.read

    def build():
        return Body(lambda self, x: self.second(Reversal.apply(self.first(x), read)))

    def between_steps(model):
        monkeypatch.setattr(module, name, 2.0)
        first = steps(model, 1)
        monkeypatch.setattr(module, name, 0.5)
        return first, steps(model, 1)

    assert not assert_as_eager(build, between_steps).graph_breaks
    loss = ORTModule(build())(rows()).sum()
    monkeypatch.setattr(module, name, 3.0)
    with pytest.raises(UnsupportedError, match=f"{name} has changed since forward"):
        loss.backward()


def test_what_forward_puts_on_ctx_ends_no_graph():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None

    found = assert_as_eager(lambda: Body(lambda self, x: Scaled.apply(self.first(x), self.factor), factor=0.5))
    assert not found.graph_breaks


def test_a_custom_backward_under_a_transform():
    class Sign(torch.autograd.Function):
        forward = staticmethod(lambda x: x.sign())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: 3 * gradient)

    assert_as_eager(lambda: Body(lambda self, x: self.first(torch.func.grad(lambda z: Sign.apply(z).sum())(x))))


@pytest.mark.parametrize(
    ("values", "hook"),
    [
        ("aba", lambda state, grad: grad if state.value == "a" else -grad),
        ((None, 3.0, None), lambda state, grad: grad if state.value is None else grad * state.value),
        ((1.0, 2.0, 3.0), lambda state, grad: grad * getattr(state, "value", 1.0)),
        (torch.arange(3.0).unbind(), lambda state, grad: grad * state.value),
    ],
)
def test_a_hook_reads_what_is_set_after_forward(values, hook):
    def forward(self, x):
        state, y = self.state, self.first(x)
        y.register_hook(lambda grad: hook(state, grad))
        return self.second(y)

    def script(model):
        for value in values[1:]:
            loss = model(rows()).sum()
            model.state.value = value
            loss.backward()

    assert_as_eager(lambda: Body(forward, state=types.SimpleNamespace(value=values[0])), script)
