"""A repeated block is lowered and loaded once, with the results of a graph that is compiled whole."""

import collections

import onnx
import pytest
import torch
import torch.nn.functional as F
from eager_kit import assert_as_eager
from gpu_kit import assert_trains_as_eager
from kernel_use import needs_kernels, results_and_gradients
from tiny_language_models import tiny_model, token_batches
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_strategy import Options, ORTModule, register_symbolic, report, unregister_symbolic
from ort_strategy.backends.cuda.graph import ProviderGraph
from ort_strategy.backends.onnx.model import OnnxModel
from ort_strategy.compiler import pipeline
from ort_strategy.ir import Graph, Origin, TensorType, Value
from ort_strategy.passes.sections import sections_of
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.native import bfloat16_level, kernel_library
from ort_strategy.runtime.plan import SessionStep

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.norm, self.up, self.down, self.last = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6), last

    def forward(self, x):
        hidden = F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)
        return self.last(x + (hidden * 0.5).tanh().sin() / 2)


class ImageBlock(nn.Sequential):
    def __init__(self):
        super().__init__()
        for _ in range(2):
            self.extend([nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.GELU()])

    def forward(self, x):
        return (x + super().forward(x)).tanh()


def in_turn(blocks, x, between=lambda x: x):
    for block in blocks:
        x = between(block(x))
    return x


def every_state(blocks, x):
    return [x := block(x) for block in blocks]


class Stack(nn.Module):
    def __init__(self, loop=in_turn, last=lambda x: x):
        super().__init__()
        self.first, self.blocks, self.loop = nn.Linear(6, 6), nn.ModuleList(Block(last) for _ in range(6)), loop

    def forward(self, x):
        return self.loop(self.blocks, self.first(x))


def train(model, shapes=((3, 5, 6), (4, 7, 6))):
    results = [torch.utils._pytree.tree_leaves(model(torch.randn(shape))) for shape in shapes]
    sum(x.sin().sum() for each in results for x in each).backward()
    return results, [[x.stride() for x in each] for each in results]


@pytest.fixture
def work(monkeypatch):
    """How many nodes were lowered, how many sessions were loaded, and how many graphs were linked or inlined."""
    counts, lower, load = collections.Counter(), pipeline.lower, OnnxModel.load
    link, inline = pipeline.link, pipeline.inline

    def count_lowered(graph, backend, refusal, passed):
        counts.update(lowered=0 if refusal else len(graph.nodes))
        return lower(graph, backend, refusal, passed)

    monkeypatch.setattr(pipeline, "lower", count_lowered)
    monkeypatch.setattr(pipeline, "inline", lambda *args: counts.update(inlined=1) or inline(*args))
    monkeypatch.setattr(OnnxModel, "load", lambda *args: counts.update(loaded=1) or load(*args))
    monkeypatch.setattr(pipeline, "link", lambda *args: counts.update(linked=1) or link(*args))
    return counts


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))


def with_checkpoints(model):
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", lambda model: model),
        pytest.param("llama", with_lora, marks=pytest.mark.slow),
        pytest.param("gpt2", with_checkpoints, marks=pytest.mark.slow),
    ],
)
def test_depth_adds_nothing_to_lower_or_load(family, change, work):
    def script(model):
        losses = [model(**batch).loss for batch in token_batches()]
        sum(losses).backward()
        return losses

    def work_at(depth):
        work.clear()
        found = assert_as_eager(lambda: change(tiny_model(family, num_hidden_layers=depth, use_cache=False)), script)
        assert (found.exports, found.arithmetic.outside, found.arithmetic.in_torch_kernels) == (1, 0, 0)
        return dict(work)

    shallow, deep = work_at(8), work_at(14)
    assert shallow["linked"] == deep["linked"] == 2
    assert deep["lowered"] == shallow["lowered"] and deep["loaded"] <= shallow["loaded"]


STACKS = {
    "every state": {"loop": every_state},
    "views of states": {"loop": lambda blocks, x: [y[:, 1:].transpose(0, 1) for y in every_state(blocks, x)]},
    "checkpointed": {"loop": lambda blocks, x: [x := checkpoint(b, x, use_reentrant=False) for b in blocks][-1]},
    "skip connections": {"loop": lambda blocks, x: in_turn(blocks, x, between=lambda y: y + x.cos())},
    "torch between sessions": {"last": lambda x: x + torch.rand_like(x)},
    "torch's kernel in sessions": {"last": lambda x: x + x.abs().add(1).lgamma()},
    "transposed in eager": {"loop": lambda blocks, x: in_turn(blocks, x.transpose(0, 1).sin())},
}


@pytest.mark.parametrize(
    "case", [x if i < 2 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(STACKS)]
)
def test_a_stack_in_sections_is_as_eager(case, work):
    assert_as_eager(lambda: Stack(**STACKS[case]), train)
    assert work["linked"] >= 1


@pytest.mark.parametrize("case", [pytest.param(x, marks=pytest.mark.slow) if i else x for i, x in enumerate(STACKS)])
def test_a_stack_in_one_session_is_as_eager(case, work, pretend_gpu):
    found = assert_as_eager(lambda: Stack(**STACKS[case]), train)
    assert "the whole graph" not in [each.op for each in found.fallbacks]
    assert work["inlined"] >= 1 and not work["linked"]


@pytest.mark.slow
def test_copied_nodes_bear_their_own_blocks_names(work, pretend_gpu, tmp_path):
    assert_as_eager(Stack, train, save_onnx=tmp_path)
    nodes = [node for file in tmp_path.glob("*forward*.onnx") for node in onnx.load(file).graph.node]
    assert work["inlined"] and {f"blocks.{number}.up" for number in range(6)} <= {x.name.split("/")[0] for x in nodes}


@pytest.mark.slow
def test_a_stack_with_a_users_stock_operator_in_one_graph(work, pretend_gpu):
    register_symbolic(aten.sin.default)(lambda g, x: g.op("Sin", x))
    try:
        assert_as_eager(Stack, train, strict=True)
    finally:
        unregister_symbolic(aten.sin.default)
    assert work["inlined"] == 2


class Loss(nn.Sequential):
    def forward(self, ids):
        return [self[0](ids, labels=ids.clone()).loss]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_on_a_gpu_depth_adds_nothing_to_lower_and_few_kernels(family, work, pretend_gpu, monkeypatch, tmp_path):
    def work_at(depth, cache):
        work.clear()
        model, ids = Loss(tiny_model(family, num_hidden_layers=depth, use_cache=False)), torch.randint(2, 50, (2, 6))
        assert_trains_as_eager(model, [[ids]], torch.bfloat16, cache_dir=tmp_path / cache)
        return dict(work)

    write = ProviderGraph.write
    monkeypatch.setattr(ProviderGraph, "write", lambda *args: work.update(kernels=1) or write(*args))
    shallow, deep = work_at(8, "shallow"), work_at(14, "deep")
    monkeypatch.setattr(pipeline, "sections_of", lambda graph: [])
    whole = work_at(14, "whole")
    assert deep["inlined"] == 2 and shallow["lowered"] == deep["lowered"] < whole["lowered"] / 2
    assert deep["kernels"] <= whole["kernels"] + 1, "a kernel at each cut would add fourteen"


def chosen_rows(x):
    return x[x[..., 0] > 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "links"),
    [
        (lambda blocks, x: chosen_rows(in_turn(blocks, x)), 2),
        (lambda blocks, x: [(y := every_state(blocks, x))[1][:, 1:], chosen_rows(y[-1])], 1),
    ],
    ids=["at the end", "after a view that is returned"],
)
def test_a_size_that_depends_on_the_data(loop, links, work):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert assert_as_eager(lambda: Stack(loop), train).exports == 1
    assert work["linked"] == links


def test_views_of_a_state_share_its_memory(work):
    def script(model):
        state, view, last = model(torch.randn(3, 5, 6))
        last.sum().backward()
        return view.data_ptr() - state.data_ptr(), view.stride()

    def loop(blocks, x):
        states = every_state(blocks, x)
        return states[2], states[2][1:].transpose(0, 2), states[-1]

    assert_as_eager(lambda: Stack(loop), script)
    assert work["linked"] == 2


@needs_kernels
@pytest.mark.parametrize(
    ("halves", "casts"),
    [
        (None, 0),
        # The cast of what the stack is given no longer shares a kernel.
        pytest.param("native", 1, marks=pytest.mark.slow),
        # Convolutions that read float32 also need each image widened again after a cut.
        pytest.param("float32", 11, marks=pytest.mark.slow),
    ],
)
def test_images_pass_between_sections_without_a_copy(halves, casts, monkeypatch, tmp_path):
    if halves == "native" and not (kernel_library().isa == "avx2" or bfloat16_level()):
        pytest.skip("these kernels have no bfloat16 products")
    if halves:
        monkeypatch.setenv("ORT_STRATEGY_BFLOAT16", halves)

    def run(name):
        plans, initialise = [], Executor.__init__
        with monkeypatch.context() as patch, torch.autocast("cpu", enabled=bool(halves)):
            patch.setattr(
                Executor, "__init__", lambda x, plan, *a, **k: plans.append(plan) or initialise(x, plan, *a, **k)
            )
            model = ORTModule(stack, Options(strict=True, cache_dir=tmp_path / name))
            results = results_and_gradients(model, [images])
        assert report(model).ort_calls > 0
        models = [step.model.serialised for plan in plans for step in plan.steps if isinstance(step, SessionStep)]
        return results, len(set(models)) < len(models), sum(len(onnx.load_from_string(x).graph.node) for x in models)

    stack, images = nn.Sequential(nn.Conv2d(3, 4, 1), *(ImageBlock() for _ in range(6))), torch.randn(2, 3, 8, 8)
    results, shares_models, kernels = run("sections")
    monkeypatch.setattr(pipeline, "sections_of", lambda graph: [])
    whole, _, whole_kernels = run("whole")
    torch.testing.assert_close(results, whole, rtol=0, atol=0)
    assert shares_models and kernels <= whole_kernels + casts, "a copy at each cut would add ten"


def products_and_sums(addends):
    graph, matrix = Graph(), TensorType(torch.float32, (4, 4), torch.device("cpu"))
    graph.inputs = [x := Value(matrix), weight := Value(matrix)]
    for block, addend in enumerate(addends):
        x = graph.add(aten.mm.default, [x, weight], [matrix], Origin(block=block)).output
        x = graph.add(aten.add.Tensor, [x, addend], [matrix], Origin(block=block), alpha=1).output
    graph.outputs = [x]
    return graph


@pytest.mark.parametrize(("usual", "odd"), [(1, 1.0), (0.0, -0.0), (1, True), (0, 2), (torch.ones(()), torch.ones(()))])
def test_sections_that_differ_in_a_constant_are_not_alike(usual, odd):
    first, second, third, *_ = sections_of(products_and_sums([usual, usual, odd, usual, usual]))
    assert first.structure == second.structure != third.structure
