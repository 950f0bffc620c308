"""Like blocks are traced once. Blocks that only look alike each keep their own behaviour."""

import collections
import types

import pytest
import torch
from block_kit import DEPTH, Stack, checkpointed, in_turn, with_batch_norm, with_decaying_weights
from eager_kit import assert_as_eager, rows, steps
from tiny_language_models import tiny_model, token_batches
from torch import nn
from torch._dynamo.variables import builder
from torch.utils.checkpoint import checkpoint

from ort_strategy.aot.joint import Joint
from ort_strategy.torch_compat.repeats.template import Template

CHOSEN = set()
GLOBAL = types.SimpleNamespace()


class Recorded(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, record):
        record.append(x)
        return self.block(x)


def recording(model, x):
    record = []
    for block in model.blocks:
        x = block(x, record)
    return x + record[-1]


def keeping_a_record(**arguments):
    model = Stack(loop=recording, **arguments)
    model.blocks = nn.ModuleList(map(Recorded, model.blocks))
    return model


@pytest.fixture
def counts(monkeypatch):
    """How many blocks Dynamo was spared, and how many were inlined from a block's own joint graph."""
    found, replay, convert = collections.Counter(), Template.replay, Joint.convert
    monkeypatch.setattr(Template, "replay", lambda *args: found.update(["copied"]) or replay(*args))
    monkeypatch.setattr(Joint, "convert", lambda *args: found.update(["differentiated"]) or convert(*args))
    return found


def collecting(model, x):
    states = []
    for block in model.blocks:
        states.append(x := block(x))
    return torch.stack(states).mean(0)


def passing_on(model, x):
    bias = x.cos()
    for block in model.blocks:
        x, bias = block(x, bias)
    return x


ALIKE = {
    "plain": {},
    "checkpointed": {"loop": checkpointed},
    "collected": {"loop": collecting},
    "passed on": {"extra": lambda block, x, bias: (x + bias, bias), "loop": passing_on},
    "buffers": {"change": with_batch_norm},
    "changed in place": {"loop": lambda model, x: [x := block(x).mul_(0.5) for block in model.blocks][-1]},
}


@pytest.mark.parametrize("case", [x if i < 2 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(ALIKE)])
def test_like_blocks_are_traced_once(case, counts):
    report = assert_as_eager(lambda: Stack(**ALIKE[case]), lambda model: steps(model, 2))
    assert (report.exports, report.arithmetic.outside) == (1, 0)
    assert counts == {"copied": DEPTH - 2, "differentiated": 2}


def tying(model):
    model.blocks[4].up.weight = model.blocks[3].up.weight


def naming_twice(model):
    GLOBAL.gain = model.gain = model.blocks[3].down.bias


def decaying_afterwards(find):
    def loop(model, x):
        return in_turn(model, x) * find(model).mul_(0.5)

    def change(model):
        with_decaying_weights(model)
        GLOBAL.gain = model.gain = model.blocks[3].decaying

    return {"extra": lambda block, x: x + block.decaying, "loop": loop, "change": change}


REACHED_AGAIN = {
    "by its name": {"loop": lambda m, x: in_turn(m, x) + sum(weight.square().sum() for weight in m.parameters())},
    "by another name": {"loop": lambda m, x: in_turn(m, x) * m.gain, "change": naming_twice},
    "before, by another name": {"loop": lambda m, x: in_turn(m, x * m.gain), "change": naming_twice},
    "by the next block": {"change": tying},
    "by a second call": {"loop": lambda m, x: in_turn(m, in_turn(m, x))},
    "in a checkpoint": {"loop": lambda m, x: checkpoint(m.blocks[4].norm, in_turn(m, x), use_reentrant=False)},
    "to be changed": decaying_afterwards(lambda m: m.blocks[3].decaying),
    "to be changed, by another name": decaying_afterwards(lambda m: m.gain),
    "to be changed, as a global": decaying_afterwards(lambda m: GLOBAL.gain),
    "as a global": {"loop": lambda m, x: in_turn(m, x) * GLOBAL.gain, "change": naming_twice},
}


@pytest.mark.parametrize(
    "case", [x if i < 2 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(REACHED_AGAIN)]
)
def test_a_weight_of_a_copied_block_that_is_reached_again(case, counts):
    script = lambda model: (steps(model, 2), list(model.parameters()))  # noqa: E731
    report = assert_as_eager(lambda: Stack(**REACHED_AGAIN[case]), script)
    assert (report.exports, report.arithmetic.outside) == (1, 0) and counts["copied"] >= DEPTH - 3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["by another name", "by the next block", "as a global"])
def test_a_weight_of_a_copied_block_that_is_untied(case):
    def script(model):
        results, block = steps(model, 1), model.blocks[3]
        block.down.bias, block.up.weight = (nn.Parameter(-x.detach()) for x in (block.down.bias, block.up.weight))
        return results + steps(model, 1)

    assert assert_as_eager(lambda: Stack(**REACHED_AGAIN[case]), script).exports == 2


def test_dynamo_builds_the_weights_of_two_blocks_only(monkeypatch):
    built, build = [], builder.wrap_to_fake_tensor_and_record
    monkeypatch.setattr(builder, "wrap_to_fake_tensor_and_record", lambda x, **k: built.append(x) or build(x, **k))
    assert_as_eager(Stack, lambda model: steps(model, 1))
    assert sum(type(x) is nn.Parameter for x in built) == 2 + 2 * 6


@pytest.mark.parametrize("change", ["wider", pytest.param("frozen", marks=pytest.mark.slow)])
def test_the_weights_of_a_copied_block_are_guarded(change):
    def script(model):
        results, block = steps(model, 1), model.blocks[4]
        if change == "wider":
            torch.manual_seed(0)
            block.up.weight, block.up.bias = nn.Parameter(torch.randn(9, 5)), nn.Parameter(torch.randn(9))
            block.down.weight = nn.Parameter(torch.randn(5, 9))
        else:
            block.up.weight.requires_grad_(False)
        return results + steps(model, 1)

    assert assert_as_eager(Stack, script).exports == 2


def test_blocks_of_different_widths_get_no_trace_of_their_own(counts):
    def widen(model):
        for width, block in enumerate(model.blocks, start=8):
            block.up, block.down = nn.Linear(5, width), nn.Linear(width, 5)

    assert assert_as_eager(lambda: Stack(change=widen), lambda model: steps(model, 2)).exports == 1
    assert counts == {"differentiated": 1}


def last(**attributes):
    return lambda model: [setattr(model.blocks[-1], name, value) for name, value in attributes.items()]


def with_gain(block, x):
    return x * block.state.gain


def changing_gain(model, x):
    for number, block in enumerate(model.blocks):
        if number == 4:
            model.state.gain = 2
        x = block(x)
    model.state.gain = 1
    return x


def changing_a_list(model, x):
    gains = [1]
    for number, block in enumerate(model.blocks):
        gains[0] += number == 4
        x = block(x, gains)
    return x


def changing_a_cell(model, x):
    gain = 1
    scale = lambda y: y * gain  # noqa: E731
    for number, block in enumerate(model.blocks):
        gain += number == 4
        x = block(x, scale)
    return x


def setting_ahead(model, x):
    model.blocks[-1].scale = 3
    x = in_turn(model, x)
    model.blocks[-1].scale = 0.5
    return x


def anchored(model, x):
    model.state.anchor = x = model.blocks[0](x, 0)
    for block in model.blocks[1:]:
        x = block(x, 1)
    del model.state.anchor
    return x


def freezing_the_last(model, x):
    for block in model.blocks[:-1]:
        x = block(x)
    with torch.no_grad():
        y = model.blocks[-1](x)
    return x + y


def halving(model, x):
    def gains():
        yield from (1, 1)
        yield from (0.5**n for n in range(DEPTH))

    each = gains()
    for block in model.blocks:
        x = block(x, each)
    return x


def with_aliases(model, x):
    for block in model.blocks:
        count = torch.zeros(5)
        x = block(x, count, count.detach())
    return x


def with_marked_function(model):
    for block in model.blocks:
        block.helper = lambda: None
    block.helper.gain = 2


def choosing(numbers):
    return lambda model: CHOSEN.update(model.blocks[number] for number in numbers)


def with_tags(model):
    for block in model.blocks:
        block.tags = [types.SimpleNamespace(), types.SimpleNamespace()]


def with_one_tag_at_last(model):
    with_tags(model)
    model.blocks[-1].tags[1] = model.blocks[-1].tags[0]


def by_tags(block, x):
    return -x if block.tags[0] is block.tags[1] else x


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


UNLIKE = {
    "custom backward": {"extra": lambda b, x: ScaledGradient.apply(x, b.scale), "change": last(scale=2.0)},
    "number": {"change": last(scale=2.0)},
    "type of a number": {"extra": lambda b, x: x * isinstance(b.scale, float), "change": last(scale=1)},
    "function": {"change": last(extra=lambda block, x: -x)},
    "layer": {"change": last(norm=nn.LayerNorm(5, eps=1))},
    "attribute": {"extra": lambda block, x: x * getattr(block, "bonus", 1), "change": last(bonus=2)},
    "mode": {"change": lambda model: model.blocks[-1].eval()},
    "frozen": {"change": lambda model: model.blocks[-1].up.requires_grad_(False)},
    "tied": {"change": lambda model: setattr(model.blocks[-1].up, "weight", model.blocks[2].up.weight)},
    "hook": {"change": lambda model: model.blocks[-1].up.register_forward_hook(lambda _, inputs, y: y * 2)},
    "forward": {"change": lambda model: setattr(model.blocks[-1].down, "forward", lambda x: x[:, :5])},
    "other shared object": {"extra": with_gain, "change": last(state=types.SimpleNamespace(gain=2))},
    "shared object changed": {"extra": with_gain, "loop": changing_gain},
    "argument changed": {"extra": lambda block, x, gains: x * gains[0], "loop": changing_a_list},
    "cell changed": {"extra": lambda block, x, scale: scale(x), "loop": changing_a_cell},
    "set ahead": {"loop": setting_ahead},
    "side effect": {"extra": lambda block, x: block.state.log.append(1) or x + len(block.state.log)},
    "argument also kept": {"extra": lambda b, x, on: x + b.state.anchor if on else x, "loop": anchored},
    "generator": {"extra": lambda block, x, gains: x * next(gains), "loop": halving},
    "aliases": {"extra": lambda block, x, a, b: (a.add_(1), x + b)[1], "loop": with_aliases},
    "entry of __dict__": {"extra": lambda block, x: x * block.__dict__.get("bonus", 1), "change": last(bonus=2)},
    "attribute of a function": {"extra": lambda b, x: x * getattr(b.helper, "gain", 1), "change": with_marked_function},
    "grad mode": {"loop": freezing_the_last},
    "one of the last": {"extra": lambda block, x: -x if block in CHOSEN else x, "change": choosing([4])},
    "one of the first": {"extra": lambda block, x: -x if block in CHOSEN else x, "change": choosing([0, 1, 2])},
    "identity": {
        "extra": lambda b, x: -x if b is b.state.top else x,
        "change": lambda m: setattr(m.state, "top", m.blocks[4]),
    },
    "one object for two": {"extra": by_tags, "change": with_one_tag_at_last},
    "unused result": {
        "extra": lambda block, x: (x, x.exp()),
        "loop": lambda m, x: [x := (r := b(x))[0] + r[1].detach() for b in m.blocks][-1],
    },
}
_BY_DEFAULT = (
    "custom backward",
    "number",
    "shared object changed",
    "argument also kept",
    "one of the first",
    "unused result",
)


@pytest.mark.parametrize(
    "case", [case if case in _BY_DEFAULT else pytest.param(case, marks=pytest.mark.slow) for case in UNLIKE]
)
def test_a_block_that_differs_keeps_its_own_behaviour(case):
    CHOSEN.clear()
    assert assert_as_eager(lambda: Stack(**UNLIKE[case]), lambda model: steps(model, 1)).arithmetic.outside == 0


def test_blocks_that_keep_a_record_have_their_parts_traced_once(counts):
    assert assert_as_eager(keeping_a_record, lambda model: steps(model, 2)).exports == 1
    assert counts["copied"] == DEPTH - 4  # Two blocks are recorded whole, and two more by parts.


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in UNLIKE if "loop" not in UNLIKE[case] and "change" in UNLIKE[case]])
def test_a_part_that_differs_keeps_its_own_behaviour(case):
    CHOSEN.clear()
    report = assert_as_eager(lambda: keeping_a_record(**UNLIKE[case]), lambda model: steps(model, 1))
    assert report.arithmetic.outside == 0


def test_a_number_that_changes_in_every_block_costs_one_export():
    def script(model):
        results = []
        for number in range(4):
            for block in model.blocks:
                block.scale = 0.5 + number / 7
            results += steps(model, 1)
        return results

    assert assert_as_eager(Stack, script).exports == 2


@pytest.mark.slow
def test_two_objects_of_a_copied_block_that_become_one(counts):
    def script(model):
        results, tags = steps(model, 1), model.blocks[4].tags
        tags[1] = tags[0]
        return results + steps(model, 1)

    assert assert_as_eager(lambda: Stack(by_tags, change=with_tags), script).exports == 2
    assert counts["copied"] >= DEPTH - 2


def test_a_copied_block_is_guarded_as_a_traced_one(counts):
    def script(model):
        results, block = steps(model, 1), model.blocks[4]
        block.scale = 2.0
        results += steps(model, 1)
        block.down.register_forward_hook(lambda module, inputs, y: -y)
        return results + steps(model, 1) + [model(rows(7))]

    assert assert_as_eager(Stack, script).exports == 3
    assert counts["copied"] >= DEPTH - 2


@pytest.mark.parametrize(
    ("family", "checkpoints"),
    [("llama", True), *(pytest.param(family, False, marks=pytest.mark.slow) for family in ("bert", "gpt2", "llama"))],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_layers_of_transformers_are_traced_once(family, checkpoints, counts):
    def build():
        model = tiny_model(family, dropout=0.0, num_hidden_layers=5, use_cache=False)
        return model.gradient_checkpointing_enable() or model if checkpoints else model

    def script(model):
        losses = [model(**batch).loss for batch in token_batches()]
        sum(losses).backward()
        return losses

    assert assert_as_eager(build, script).exports == 1
    assert counts["copied"] >= 3 - checkpoints and counts["differentiated"] == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_layers_that_fill_a_cache_have_their_parts_traced_once(counts):
    def script(model):
        output = model(**next(iter(token_batches())))
        output.loss.backward()
        return [output.loss, *(x for layer in output.past_key_values.layers for x in (layer.keys, layer.values))]

    assert assert_as_eager(lambda: tiny_model("llama", dropout=0.0, num_hidden_layers=7), script).exports == 1
    assert counts["copied"] >= 3 * 3  # Two norms and the perceptron, in each of the last three.
