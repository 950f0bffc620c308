"""What `forward` does to Python's objects, and reads from them, is what it does in eager."""

import collections
import functools
import operator
import random
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from eager_kit import Body, assert_as_eager, error_of, rows, steps

from ort_strategy import ORTModule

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


def test_the_isinstance_of_torchscript_ends_no_graph():
    def forward(self, x):
        return self.second(self.first(x) * (2 if torch.jit.isinstance(x, torch.Tensor) else 3))

    assert not assert_as_eager(lambda: Body(forward), steps).graph_breaks


class Plain:
    pass


@pytest.mark.parametrize("make", [Plain, list, dict, set, collections.deque, torch.nn.Tanh])
@pytest.mark.parametrize(
    "are_one",
    [lambda a, b: a is b, operator.is_not, lambda a, b: a != b, lambda a, b: a in [b], lambda a, b: (a,) == (b,)],
)
def test_two_objects_that_become_one(make, are_one):
    def script(model):
        inner = getattr(model, "module", model)
        before = steps(model, 2)
        inner.pair[1] = inner.pair[0]
        return before, steps(model, 1)

    def forward(self, x):
        return self.first(x) if are_one(*self.pair) else self.second(x)

    report = assert_as_eager(lambda: Body(forward, pair=[make(), make()]), script)
    changes = are_one(make(), one := make()) != are_one(one, one)
    assert not report.graph_breaks and report.exports == 1 + changes


SENTINELS = {
    "named tuple": functools.partial(collections.namedtuple("Pair", "first second"), None, 0),
    "tuple": lambda: tuple(range(2)),
    "size": lambda: torch.Size([2]),
    "partial": lambda: functools.partial(abs),
}


@pytest.mark.parametrize("make", SENTINELS.values(), ids=SENTINELS)
def test_a_sentinel_is_told_from_its_equal(make):
    def forward(self, x, given):
        return self.first(x) if given is self._hooks else self.second(x)

    assert_as_eager(lambda: Body(forward, _hooks=make()), lambda m: [m(rows(), x) for x in (make(), m._hooks)])


GLOBALS = {}
SHARED = {
    "weight": (lambda gain: torch.nn.Parameter(torch.full((5,), gain)), lambda x: x),
    "tensor": (lambda gain: torch.full((5,), gain), lambda x: x),
    "list": (lambda gain: [gain], lambda x: x[0]),
    "dictionary": (lambda gain: {"gain": gain}, lambda x: x["gain"]),
    "object": (lambda gain: types.SimpleNamespace(gain=gain), lambda x: x.gain),
    "module": (lambda gain: torch.nn.PReLU(5, gain), lambda x: x.weight),
}


@pytest.mark.parametrize("is_global_first", [True, False])
@pytest.mark.parametrize(("make", "read"), SHARED.values(), ids=SHARED)
def test_a_global_that_names_an_attribute_and_then_another(make, read, is_global_first):
    def forward(self, x):
        if is_global_first:
            return self.first(x * read(GLOBALS["named"])) * read(self.own)
        return self.first(x * read(self.own)) * read(GLOBALS["named"])

    def script(model):
        inner = getattr(model, "module", model)
        GLOBALS["named"] = inner.own
        before = steps(model, 2)
        GLOBALS["named"] = inner.other
        return before, steps(model, 1)

    report = assert_as_eager(lambda: Body(forward, own=make(2.0), other=make(3.0)), script)
    assert not report.graph_breaks and report.exports == 2


def test_objects_that_are_only_read_may_become_one():
    def script(model):
        pool = [{"weight": 2} for _ in range(3)]
        return [model(rows(), [pool[i] for i in chosen]) for chosen in ((0, 1, 2), (0, 0, 1), (2, 1, 2))]

    def forward(self, x, tasks):
        return self.first(x) * sum(task["weight"] for task in tasks)

    assert assert_as_eager(lambda: Body(forward), script).exports == 1


LOOKUPS = {
    "a dictionary's keys": lambda self: self.key in self.table,
    "get": lambda self: self.table.get(self.key, 0),
    "a set": lambda self: self.key in self.members,
    "a set that the call makes": lambda self: len({self.key, self.other}) == 1,
    "keys that are tuples": lambda self: (self.key, 1) in {(self.other, 1): 0},
    "a deque": lambda self: self.key in collections.deque([self.other]),
    "a dictionary's items": lambda self: (0, self.key) in {0: self.other}.items(),
    "the method behind ==": lambda self: self.key.__eq__(self.other) is True,
}


@pytest.mark.parametrize("make", [Plain, pytest.param(torch.nn.Tanh, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_object_that_becomes_one_of_those_looked_through(make, lookup):
    def build():
        other = make()
        return Body(forward, key=make(), other=other, table={other: 1}, members={other})

    def forward(self, x):
        return self.first(x) if LOOKUPS[lookup](self) else self.second(x)

    def script(model):
        before, model.key = steps(model, 2), model.other
        return before, steps(model, 1)

    found = assert_as_eager(build, script)
    assert found.graphs[1].cause == f"two {make.__name__} objects became one, or one became two"


@pytest.mark.parametrize(
    "are_one",
    [
        lambda a, b: a.forward == b.forward,
        lambda a, b: a.forward is b.forward,
        lambda a, b: a.forward in {b.forward},
        lambda a, b: [b.forward].count(a.forward),
        lambda a, b: hash(a) == hash(b),
    ],
)
def test_methods_and_hashes_follow_their_objects(are_one):
    def forward(self, x, a, b):
        x = self.first(x)
        return self.second(x) if are_one(a, b) else -x

    def script(model):
        one, other = torch.nn.Tanh(), torch.nn.Tanh()
        return [model(rows(), one, x) for x in (other, one, other)]

    assert_as_eager(lambda: Body(forward), script)


def entered_after_a_break(self, x, make):
    mode, first = make(), self.first(x)
    torch._dynamo.graph_break()
    second = self.second(first)
    with mode:
        third = self.first(second)
    return first, second, third, self.second(x)


def kept_for_later(self, x, make):
    self.mode, first = make(), self.first(x)
    with self.mode:
        return first, self.second(first)


def entered_under_another_mode(self, x, make):
    mode = make()
    with torch.no_grad():
        with mode:
            first = self.first(x)
        return first, self.second(x)


@pytest.mark.parametrize("make", [torch.no_grad, torch.enable_grad, lambda: torch.set_grad_enabled(False)])
@pytest.mark.parametrize("forward", [entered_after_a_break, kept_for_later, entered_under_another_mode])
def test_a_grad_mode_that_is_not_entered_where_it_is_made(forward, make):
    def script(model):
        with torch.enable_grad():
            results = model(rows())
            return results, [y.requires_grad for y in results], torch.is_grad_enabled()

    assert_as_eager(lambda: Body(functools.partial(forward, make=make)), script)
