"""A graph is not used once something that it has assumed no longer holds."""

import functools
import os
import types

import pytest
import torch
import torch.nn.functional as F
from eager_kit import Body, assert_as_eager, rows, steps
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::ort_strategy.ORTWarning")


@pytest.mark.parametrize("place", ["own class", "base", "subclass", "property"])
def test_a_method_that_is_replaced_later(place):
    def build():
        class Base(nn.Module):
            factor = property(lambda self: 2)

            def helper(self, x):
                return x.tanh()

        class Layer(Base):
            def forward(self, x):
                return self.helper(x) * self.factor

        return nn.Sequential(nn.Linear(5, 5), Layer())

    def script(model):
        before, layer = steps(model, 1), type(model[1])
        match place:
            case "own class":
                layer.forward = lambda self, x: -x
            case "property":
                layer.factor = property(lambda self: 3)
            case _:
                (layer if place == "subclass" else layer.__base__).helper = lambda self, x: x.cos()
        return before, steps(model, 2)

    assert assert_as_eager(build, script).graphs[1].cause == "a method of a class was replaced"


def test_hooks_for_all_modules_come_and_go():
    def script(model):
        results = steps(model, 1)
        with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1):
            results += steps(model, 1)
        return results + steps(model, 1)

    assert_as_eager(lambda: Body(lambda self, x: self.second(self.first(x))), script)


@pytest.mark.parametrize("make", [lambda: {"n": 1}, lambda: types.SimpleNamespace(n=1)], ids=["dict", "object"])
def test_two_objects_that_are_later_one(make):
    def forward(self, x, a, b):
        if isinstance(a, dict):
            a["n"] += 1
            return self.first(x) * b["n"]
        a.n += 1
        return self.first(x) * b.n

    assert_as_eager(lambda: Body(forward), lambda m: (m(rows(), make(), make()), m(rows(), one := make(), one)))


def test_dictionaries_whose_order_counts_are_one_and_then_two():
    def forward(self, x, a, b):
        return self.first(x) * (sum(a.values()) + 2 * sum(b.values()) + (a is b))

    def script(model):
        one = {"n": 1, "m": 2}
        return [model(rows(), one, other) for other in (dict(one), one, dict(one), one)]

    found = assert_as_eager(lambda: Body(forward), script)
    assert (found.exports, found.ort_calls) == (2, 4)


def test_inputs_that_later_share_memory():
    def script(model):
        apart, near, far = (rows(), rows()), rows(4), rows(6)
        return [model(*pair) for pair in (apart, (far[:3], far[3:]), (near[1:], near[:3]))], near, far

    found = assert_as_eager(lambda: Body(lambda self, a, b: self.first(a.add_(1) * b)), script)
    assert found.ort_calls == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda kind: setattr(kind, "activate", classmethod(lambda _, x: x.relu())),
        lambda kind: setattr(kind.forward, "__code__", (lambda _, x: x.cos()).__code__),
    ],
)
def test_a_class_method_or_a_functions_code_is_replaced(change):
    def build():
        class Activation(torch.nn.Module):
            @classmethod
            def activate(cls, x):
                return x.tanh()

            def forward(self, x):
                return self.activate(x)

        return Body(lambda self, x: self.activation(self.first(x)), activation=Activation())

    assert_as_eager(build, lambda model: (steps(model), change(type(model.activation)), steps(model)))


def test_what_the_standard_library_reads_from_its_globals(monkeypatch):
    def script(model):
        results = steps(model, 1)
        with monkeypatch.context() as patch:
            for gain in "23":
                patch.setenv("GAIN_OF_A_TEST", gain)
                results += steps(model, 1)
        return results

    forward = lambda self, x: self.first(x) * int(os.getenv("GAIN_OF_A_TEST", "1"))  # noqa: E731
    assert assert_as_eager(lambda: Body(forward), script).exports == 3


class Doubling:
    def __init__(self, original):
        self.original = original

    def __call__(self, *args, **kwargs):
        return self.original(*args, **kwargs) * 2


def doubling(original):
    return lambda *args, **kwargs: original(*args, **kwargs) * 2


PATCHES = {
    "function": (F, "silu", doubling),
    "method": (torch.Tensor, "sin", doubling),
    "built-in function": (torch, "cos", doubling),
    "operator": (torch.Tensor, "__neg__", doubling),
    "with wraps": (F, "silu", lambda original: functools.wraps(original)(doubling(original))),
    "partial": (F, "silu", lambda original: functools.partial(doubling(original))),
    "object": (F, "silu", Doubling),
}


@pytest.mark.parametrize("is_known_to_dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [x if i < 3 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(PATCHES)]
)
def test_a_patch_of_torch_that_calls_what_it_replaces_applies_once(case, is_known_to_dynamo, monkeypatch):
    """Dynamo lists torch's functions when it first needs them, which may be before or after the patch."""
    (owner, name, make_patch), rules = PATCHES[case], torch._dynamo.trace_rules.get_torch_obj_rule_map
    rules()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, make_patch(getattr(owner, name)))
        if is_known_to_dynamo:
            patch.setattr(torch._dynamo.trace_rules, "get_torch_obj_rule_map", functools.cache(rules.__wrapped__))
        assert_as_eager(lambda: Body(lambda self, x: -self.first(torch.cos(F.silu(self.first(x)))).sin()))


@pytest.mark.parametrize("case", ["function", "built-in function"])
def test_such_a_patch_applies_once_in_a_fragment_that_is_left_in_torch(case, monkeypatch):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return torch.cos(F.silu(x))

    owner, name, make_patch = PATCHES[case]
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    monkeypatch.setattr(owner, name, make_patch(getattr(owner, name)))
    assert_as_eager(lambda: Body(forward))


def test_a_key_that_was_missing_is_seen_once_it_is_there(monkeypatch):
    def forward(self, x):
        try:
            x = x * self.table["gain"]
        except KeyError:
            x = -x
        return self.first(x) + int(os.environ.get("SHIFT_OF_A_TEST", "0"))

    def script(model):
        results = steps(model, 1)
        model.table["gain"] = 3
        results += steps(model, 1)
        with monkeypatch.context() as patch:
            patch.setenv("SHIFT_OF_A_TEST", "5")
            return results + steps(model, 1)

    assert_as_eager(lambda: Body(forward, table={}), script)


@pytest.mark.parametrize(
    "lacks",
    [lambda x: "mean" not in x.__dict__, lambda x: vars(x).get("mean") is None],
    ids=["__dict__", "vars"],
)
def test_a_key_that_an_objects_dictionary_lacks_at_first(lacks):
    def forward(self, x):
        if lacks(self):
            self.mean = x.mean()
        return self.first(x - self.mean)

    assert_as_eager(lambda: Body(forward))
