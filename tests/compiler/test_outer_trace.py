"""AOTAutograd's trace around repeated blocks sees few of their weights, and a run of blocks as one call."""

import pytest
import torch
from block_kit import DEPTH, Stack, checkpointed, in_turn, with_batch_norm, with_decaying_weights
from eager_kit import assert_as_eager, steps
from torch import nn

from ort_strategy.aot import blocks, tracing
from ort_strategy.aot.joint import Joint
from ort_strategy.aot.weights import HiddenWeight


def with_norms_cut_off(model):
    """The first weight of each block gets no gradient, and nor does the input of the first block."""
    model.first.requires_grad_(False)
    for block in model.blocks:
        block.norm.register_forward_hook(lambda module, inputs, y: y.detach())


def sharing_memory(model):
    flat = torch.randn(DEPTH, 8)
    for block, row in zip(model.blocks, flat, strict=True):
        block.up.bias = nn.Parameter(row)


WEIGHTS = {
    "usual": ({}, [5 * DEPTH]),
    "frozen": ({"change": lambda model: [block.norm.requires_grad_(False) for block in model.blocks]}, [5 * DEPTH]),
    "read elsewhere": ({"loop": lambda m, x: in_turn(m, x) * m.blocks[2].down.bias}, [5 * DEPTH - 1]),
    "sharing memory": ({"change": sharing_memory}, [5 * DEPTH, 0]),
    "first without a gradient": ({"change": with_norms_cut_off}, [5 * DEPTH, 0]),
    "changed": ({"extra": lambda b, x: x + b.decaying.mul_(0.5), "change": with_decaying_weights}, [6 * DEPTH, 0]),
    "result is a view": ({"extra": lambda block, x: x.repeat(1, 2)[:, 1:6]}, [5 * DEPTH, 0]),
}


@pytest.mark.parametrize("case", [x if "first" in x else pytest.param(x, marks=pytest.mark.slow) for x in WEIGHTS])
def test_the_trace_around_blocks_sees_only_the_weights_that_it_needs(case, monkeypatch):
    def trace(joint, module, inputs, *args, **kwargs):
        hidden.extend([] if kwargs.get("is_block") else [sum(isinstance(x, HiddenWeight) for x in inputs)])
        original(joint, module, inputs, *args, **kwargs)

    hidden, original, (arguments, expected) = [], Joint.__init__, WEIGHTS[case]
    monkeypatch.setattr(Joint, "__init__", trace)
    assert_as_eager(lambda: Stack(**arguments), lambda model: (steps(model, 2), list(model.parameters())))
    assert hidden == expected


def sharing(make):
    def loop(model, x):
        shared = make(x)
        for block in model.blocks:
            x = block(x, shared)
        return x

    return {"extra": lambda block, x, shared: x * shared, "loop": loop}


def with_a_tied_weight(model):
    for block in model.blocks:
        block.up.weight = model.blocks[0].up.weight


def doubling_the_third(model, x):
    for number, block in enumerate(model.blocks):
        x = block(x * 2 if number == 3 else x)
    return x


def reading_the_third(model, x):
    states = [x := block(x) for block in model.blocks]
    return x * states[2]


# With how many blocks each call in the trace stands for.
RUNS = {
    "plain": ({}, [6]),
    "checkpointed": ({"loop": checkpointed}, [6]),
    "a mask": (sharing(lambda x: x > 0), [6]),
    "without gradients": ({"loop": lambda m, x: x * torch.no_grad()(in_turn)(m, x)}, [1, 5]),
    "detached": ({"loop": lambda m, x: x * in_turn(m, x).detach()}, [6]),
    "an input without a gradient": ({"change": lambda m: m.first.requires_grad_(False)}, [1, 5]),
    "frozen in the middle": ({"change": lambda m: m.blocks[2:4].requires_grad_(False)}, [2, 2, 2]),
    "work between": ({"loop": doubling_the_third}, [3, 3]),
    "a result is read again": ({"loop": reading_the_third}, [3, 3]),
    "a shared input with a gradient": (sharing(torch.cos), [1] * 6),
    "a tied weight": ({"change": with_a_tied_weight}, [1] * 6),
    "buffers": ({"change": with_batch_norm}, [1] * 6),
}


@pytest.mark.parametrize("case", [pytest.param(x, marks=pytest.mark.slow) if i else x for i, x in enumerate(RUNS)])
def test_blocks_that_only_pass_one_result_on_are_one_call(case, monkeypatch):
    def inline(graph, signature):
        calls = [blocks._calls.get()[node.args[0]] for node in graph.nodes if node.op is blocks._BLOCK]
        runs.append([1 + len(call.followers) for call in calls])
        blocks.inline_blocks(graph, signature)

    runs, (arguments, expected) = [], RUNS[case]
    monkeypatch.setattr(tracing, "inline_blocks", inline)
    assert_as_eager(lambda: Stack(**arguments), lambda model: steps(model, 2))
    assert runs == [expected]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ort_strategy.ORTWarning")
def test_a_change_in_place_reaches_a_blocks_weight_that_shares_its_memory():
    def share(model):
        model.register_buffer("alias", model.blocks[3].down.bias.data)

    def loop(model, x):
        model.alias.add_(1)
        return in_turn(model, x)

    assert_as_eager(lambda: Stack(loop=loop, change=share), lambda model: steps(model, 2), on_ort=False)
