"""What `forward` does to Python's objects, and reads from them, is what it does in eager."""

import collections
import functools
import os
import random
import sys
import threading
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from eager_kit import Body, assert_as_eager, error_of, rows, steps
from torch import nn

from ort_strategy import ORTModule, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::ort_strategy.ORTWarning")


@pytest.mark.parametrize(
    "draw",
    [
        lambda self: random.uniform(1, 2),
        lambda self: random.random() + random.randint(1, 4),
        lambda self: random.choice([1, 2, 3]),
        lambda self: self.generator.randrange(1, 9),
        lambda self: self.generator.gauss(0, 1),
        lambda self: random.Random(3).random(),
    ],
)
def test_pythons_random_numbers(draw):
    def build():
        return Body(lambda self, x: self.second(self.first(x) * draw(self)), generator=random.Random(1))

    assert assert_as_eager(build, lambda model: (steps(model, 6), model.generator.random())).exports <= 4


@pytest.mark.parametrize("add", ["append", "appendleft", "extend"])
def test_a_bounded_deque(add):
    def forward(self, x):
        getattr(self.memory, add)(x if add == "extend" else x[0])
        return self.first(x) + sum(self.memory)

    assert_as_eager(lambda: Body(forward, memory=collections.deque(maxlen=2)), lambda m: (steps(m, 4), list(m.memory)))


@pytest.mark.parametrize("make", [lambda: torch.randn(5), lambda: (torch.randn(5),), list])
def test_a_cached_function_gives_the_same_object(make):
    def forward(self, x):
        kept = self.cached()
        if isinstance(kept, list):
            kept.append(1)
        return self.first(x) * kept[0] * len(kept)

    assert_as_eager(lambda: Body(forward, cached=functools.cache(lambda: make())))


def test_a_cached_number_ends_no_graph():
    width = functools.cache(lambda: 5)
    assert not assert_as_eager(lambda: Body(lambda self, x: self.first(x) / width())).graph_breaks


@pytest.mark.parametrize("constructor", [torch.Tensor, torch.FloatTensor])
def test_a_legacy_constructor_with_a_size(constructor):
    assert_as_eager(lambda: Body(lambda self, x: self.first(x) + constructor(x.size()).normal_()))


def test_an_error_leaves_what_eager_leaves():
    def forward(self, x, index):
        self.calls.append("before")
        with torch.autocast("cpu", torch.bfloat16):
            picked = x[index]
        self.calls.append("after")
        return self.first(picked)

    def script(model):
        errors = [error_of(model, rows(), torch.tensor([0, last])) for last in (1, 7, 2)]
        nesting = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        return errors, model.calls, torch.is_autocast_enabled("cpu"), nesting

    assert_as_eager(lambda: Body(forward, calls=[]), script)


def test_forward_may_handle_an_error():
    def forward(self, x, index):
        try:
            x = x[index]
        except IndexError:
            x = -x[:2]
        return self.first(x)

    found = assert_as_eager(lambda: Body(forward), lambda m: [m(rows(), torch.tensor([0, i])) for i in (1, 7, 2)])
    assert found.ort_calls == 2 and "its own code handles" in found.fallbacks[0].reason


@pytest.mark.parametrize(
    "unused",
    [
        lambda x, index: x[index],
        lambda x, index: F.embedding(index, x),
        lambda x, index: x.index_select(0, index),
        lambda x, index: F.cross_entropy(x[:2], index),
        lambda x, index: torch._assert_async(index.max() < 3),
    ],
)
def test_a_check_whose_result_nothing_reads(unused):
    def build():
        return Body(lambda self, x, index: (unused(x, index), self.first(x))[1])

    assert_as_eager(build, lambda model: [error_of(model, rows(), torch.tensor([0, last])) for last in (1, 7, 2)])


def test_a_draw_that_nothing_reads():
    assert_as_eager(lambda: Body(lambda self, x: (torch.rand_like(x), F.dropout(self.first(x)))[1]))


def test_a_nested_batch_is_changed_in_place_under_inference_mode():
    def forward(self, batch):
        batch.views[0].image.mul_(3)
        batch.scores = self.first(batch.views[0].image)

    @torch.inference_mode()
    def script(model):
        batch = types.SimpleNamespace(views=[types.SimpleNamespace(image=rows())])
        model(batch)
        return batch.views[0].image, batch.scores

    assert_as_eager(lambda: Body(forward), script)


def test_an_export_leaves_the_draws_of_another_thread_alone():
    drawn = []

    @torch.compiler.assume_constant_result
    def draw_elsewhere():
        thread = threading.Thread(target=lambda: drawn.append(float(torch.rand(1))))
        thread.start()
        thread.join()
        return 1

    model = ORTModule(Body(lambda self, x: self.first(x) * draw_elsewhere()))
    model(torch.ones(3, 5))
    assert drawn and float(torch.rand(1)) not in drawn


# ---- What a graph has assumed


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


def test_inputs_that_later_share_memory():
    def script(model):
        apart, near, far = (rows(), rows()), rows(4), rows(6)
        return [model(*pair) for pair in (apart, (far[:3], far[3:]), (near[1:], near[:3]))], near, far

    found = assert_as_eager(lambda: Body(lambda self, a, b: self.first(a.add_(1) * b)), script)
    assert found.ort_calls == 2


# ---- What backward reads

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


def test_an_ordered_dict_is_reordered():
    def forward(self, x):
        self.table.move_to_end(key := next(iter(self.table)))
        return self.first(x) * self.table[key]

    assert_as_eager(lambda: Body(forward, table=collections.OrderedDict(a=1, b=2, c=3)))


def test_a_subclass_of_deque():
    class Window(collections.deque):
        pass

    def forward(self, x):
        self.window.append(x.mean())
        return self.first(x) * sum(self.window)

    assert_as_eager(lambda: Body(forward, window=Window(maxlen=2)))


def test_a_cached_function_gives_the_same_object_and_the_old_number():
    def build():
        state = types.SimpleNamespace(gain=1.0)
        seen, gain = functools.cache(lambda: set()), functools.cache(lambda: state.gain)

        def forward(self, x):
            seen().add(len(seen()))
            return self.first(x) * len(seen()) * gain()

        return Body(forward, state=state)

    def script(model):
        before = steps(model)
        model.state.gain = 3.0
        return before, steps(model)

    assert_as_eager(build, script)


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


def test_only_the_parameters_of_the_head_that_ran_backward_are_told_so():
    def script(model):
        told = []
        for name, weight in model.named_parameters():
            weight.register_post_accumulate_grad_hook(lambda _, name=name: told.append(name))
        for head in (0, 1, 0):
            model(rows())[head].sum().backward()
        return sorted(told)

    assert_as_eager(lambda: Body(lambda self, x: (self.first(x), self.second(x))), script)


@pytest.mark.filterwarnings("ignore:100% of")
def test_inputs_that_overlap_a_parameter_or_share_a_numpy_array():
    def script(model):
        array = rows(2).numpy().ravel()
        pairs = rows(2).unbind(), (model.first.bias.data, rows()[0]), map(torch.from_numpy, (array[:5], array[2:7]))
        return [model(rows(), *pair) for pair in pairs]

    assert_as_eager(lambda: Body(lambda self, x, changed, read: changed.mul_(2) + self.first(x) + read), script)


@pytest.mark.parametrize("x", [torch.full([3, 48], 123456.7), torch.linspace(-1e19, 1e19, 144).view(48, 3).T])
def test_the_variance_of_constant_or_huge_rows(x):
    assert_as_eager(lambda: Body(lambda self, x: (x.var(-1), x.std(-1))), lambda model: model(x))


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


def looked_up(hidden, index):
    try:
        with torch.no_grad():
            return hidden[index].sum(0)
    except (KeyError, IndexError):
        return 3


@pytest.mark.parametrize("place", ["forward", "a function"])
def test_except_catches_an_operators_error_after_a_graph_break(place):
    def forward(self, x, index):
        hidden = self.first(x)
        hidden = hidden / (1 + hidden.abs().max().item())
        if place == "a function":
            return self.second(hidden + looked_up(hidden, index))
        try:
            hidden = hidden + hidden[index].sum(0)
        except:  # noqa: E722
            hidden = hidden * 3
        return self.second(hidden)

    found = assert_as_eager(lambda: Body(forward), lambda model: [model(rows(), torch.tensor([i])) for i in (0, 99, 1)])
    assert found.arithmetic.outside == 0


# ---- NumPy, and an object's own dictionary


def test_numpy_gives_its_own_values_and_types():
    def forward(self, x):
        self.decay *= numpy.exp(-0.1)
        self.width = numpy.sqrt(x.shape[1])
        return self.first(x) * self.decay + torch.from_numpy(numpy.floor(numpy.arange(1, 6) / 41 * 41))

    def script(model):
        log = [(steps(model, 1), model.decay, model.width) for _ in range(3)]
        return log, [type(x).__name__ for x in log[-1][1:]]

    assert_as_eager(lambda: Body(forward, decay=1.0), script)


def test_numpys_scalars_end_no_graph():
    def script(model):
        return [(setattr(model, "ramp", numpy.tanh(number)), steps(model, 1)) for number in (0.1, 0.2, 0.3)]

    found = assert_as_eager(lambda: Body(lambda self, x: self.first(x) * self.ramp / numpy.sqrt(x.shape[1])), script)
    assert (found.exports, found.graph_breaks) == (1, ())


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


def test_a_weight_that_is_swapped_for_one_call():
    def forward(self, x):
        weight = self.first.weight
        del self.first.weight
        self.first.weight = weight * 2
        hidden = self.first(x)
        del self.first.weight
        self.first.weight = weight
        return self.second(hidden)

    assert_as_eager(lambda: Body(forward))
