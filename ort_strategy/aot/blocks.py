"""A repeated block is differentiated once. The graph around it sees one operator, whose IR is inlined afterwards."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from ort_strategy.aot.conversion import module_name
from ort_strategy.aot.joint import Joint
from ort_strategy.aot.weights import HiddenWeight, WeightsNeeded, is_plain, kind_of
from ort_strategy.ir import Graph, Node, Origin, Signature, Value, values_in
from ort_strategy.ir.graph import substitute
from ort_strategy.ir.layout import root_of
from ort_strategy.runtime.sizes import readings
from ort_strategy.torch_compat.aot import apart_from_trace
from ort_strategy.torch_compat.modes import computing_mode
from ort_strategy.torch_compat.operators import register_fake
from ort_strategy.torch_compat.private import suggest_memory_format
from ort_strategy.torch_compat.shapes import layout_expressions

_library = torch.library.Library("ort_strategy", "FRAGMENT")
# The last result stands for what the block saves. The tag keeps it in order, as it may draw random numbers.
_library.define("block(int call, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.nondeterministic_seeded])
_library.define("block_backward(int call, Tensor saved, Tensor[] gradients) -> Tensor[]")
_BLOCK, _BLOCK_BACKWARD = torch.ops.ort_strategy.block.default, torch.ops.ort_strategy.block_backward.default


@dataclass(eq=False)
class _Call:
    joint: Joint
    paths: tuple[str, str]
    """Of the module that was traced, and of the one that is called."""
    hidden: Mapping[int, int]
    """For each of the block's inputs that is a hidden weight, its position among those of the whole graph."""
    has_backward: bool = False
    results: Sequence[Tensor] = ()
    followers: list[tuple["_Call", int]] = field(default_factory=list)
    """Calls that the trace does not see, each with the slot in which it takes the result of the one before."""

    @property
    def gradient_examples(self) -> list[Tensor | None]:
        """As the graph around the block sees them."""
        return [None if slot in self.hidden else x for slot, x in enumerate(self.joint.gradient_examples)]


_calls: ContextVar[list[_Call]] = ContextVar("calls")


@contextlib.contextmanager
def tracing_blocks() -> Iterator[None]:
    token = _calls.set([])
    try:
        yield
    finally:
        _calls.reset(token)


class Block(nn.Module):
    """Stands for a subgraph while the graph that calls it is traced."""

    def __init__(self, differentiate: Callable[..., Joint], subgraph: fx.GraphModule, path: str) -> None:
        super().__init__()
        self._differentiate, self._subgraph, self._path = differentiate, subgraph, path
        self._joints: dict[Hashable, Joint | None] = {}

    def forward(
        self, path: str, *inputs: Any, carried: int | None = None, weights: Mapping[int, int] = {}
    ) -> Sequence[Tensor]:
        """`carried` and `weights` come from `hide_weights`."""
        hidden = {slot: x.position for slot, x in enumerate(inputs) if isinstance(x, HiddenWeight)}
        key = computing_mode(), *(x.kind if isinstance(x, HiddenWeight) else kind_of(x) for x in inputs)
        if key not in self._joints:
            self._joints[key] = self._trace([x.tensor if isinstance(x, HiddenWeight) else x for x in inputs])
        joint = self._joints[key]
        if hidden and (joint is None or not hidden.keys().isdisjoint(joint.signature.mutated)):
            raise WeightsNeeded
        if joint is None:
            return fx.Interpreter(self._subgraph).run(*inputs)
        calls, paths = _calls.get(), (module_name(self._path), module_name(path))
        if hidden and carried is not None and calls and _can_follow(calls[-1], joint, inputs, carried, weights):
            calls[-1].followers.append((_Call(joint, paths, weights), carried))
            return calls[-1].results
        calls.append(call := _Call(joint, paths, hidden))
        call.results = _BlockFunction.apply(len(calls) - 1, *inputs)
        for position, new in zip(joint.signature.mutated, call.results, strict=False):
            inputs[position].copy_(new)
        return call.results[len(joint.signature.mutated) :]

    def _trace(self, inputs: Sequence[Any]) -> Joint | None:
        if not all(is_plain(x) for x in inputs if isinstance(x, Tensor)):
            return None
        with apart_from_trace():
            fresh = [_like(x).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
            joint = self._differentiate(self._subgraph, fresh)
        return joint if joint.is_self_contained and all(map(is_plain, joint.result_examples)) else None


def _can_follow(last: _Call, joint: Joint, inputs: Sequence[Any], carried: int, weights: Collection[int]) -> bool:
    """Whether the result and the gradient can pass from block to block as they are, and nothing has to be added up."""
    if last.joint is not joint or joint.signature.results != 1 or inputs[carried] is not last.results[0]:
        return False
    gradients = [(slot, x) for slot, x in enumerate(joint.gradient_examples) if x is not None and slot not in weights]
    given = [(carried, layout_expressions(x)) for x in joint.tangent_examples]
    return [(slot, layout_expressions(x)) for slot, x in gradients] == given


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: int, *inputs: Any) -> tuple[Tensor, ...]:
        *results, ctx.saved = _BLOCK(call, [x for x in inputs if isinstance(x, Tensor)])
        ctx.call, differentiable = call, _calls.get()[call].joint.signature.differentiable
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for position, x in enumerate(results) if position not in differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call = _calls.get()[ctx.call]
        joint, call.has_backward = call.joint, True
        given = [gradients[position] for position in joint.signature.differentiable]
        formats = map(suggest_memory_format, joint.tangent_examples)
        tangents = [x.contiguous(memory_format=each) for x, each in zip(given, formats, strict=True) if x is not None]
        if len(tangents) < len(given):
            raise NotImplementedError("a result of a block gets no gradient")
        found = iter(_BLOCK_BACKWARD(ctx.call, ctx.saved, tangents))
        return None, *(None if x is None else next(found) for x in call.gradient_examples)


@register_fake(_BLOCK, _library)
def _results(call: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [*map(_like, _calls.get()[call].joint.result_examples), torch.empty(0)]


@register_fake(_BLOCK_BACKWARD, _library)
def _gradients(call: int, saved: Tensor, gradients: Sequence[Tensor]) -> list[Tensor]:
    return [_like(x) for x in _calls.get()[call].gradient_examples if x is not None]


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def inline_blocks(graph: Graph, signature: Signature) -> None:
    """That also gives each hidden weight its place among the inputs, and its gradient one among the outputs."""
    calls, symbols = _calls.get(), readings(graph.inputs[: signature.arguments])
    block_of = functools.cache(functools.partial(_block_graph, symbols=symbols))
    instances: dict[tuple[Value, _Call], _Instance] = {}
    unfinished = {call for call in calls if call.has_backward and (call.hidden or call.followers)}

    def forward(call: _Call, visible: Sequence[Value], saved: Value) -> list[Value]:
        block = block_of(call.joint)
        slots = (slot for slot, x in enumerate(block.inputs[: call.joint.signature.arguments]) if isinstance(x, Value))
        arguments = dict(zip((slot for slot in slots if slot not in call.hidden), visible, strict=True))
        for each in (call, *(follower for follower, _ in call.followers)):
            instances[saved, each] = _Instance(graph, signature, block, each, len(instances))
        results = instances[saved, call].forward(arguments)
        for follower, carried in call.followers:
            results = instances[saved, follower].forward(arguments | {carried: results[0]})
        return [*results, saved]

    def backward(call: _Call, saved: Value, tangents: Sequence[Any]) -> list[Value]:
        unfinished.discard(call)
        for follower, carried in reversed(call.followers):
            tangents = [instances[saved, follower].backward(tangents)[carried]]
        return list(instances[saved, call].backward(tangents).values())

    def rule(node: Node) -> Sequence[Value] | None:
        if node.op is _BLOCK:
            return forward(calls[node.args[0]], node.args[1], node.outputs[-1])
        return backward(calls[node.args[0]], *node.args[1:]) if node.op is _BLOCK_BACKWARD else None

    graph.rewrite(rule)
    if unfinished:
        raise WeightsNeeded  # A block's backward gave only hidden gradients, and so was taken for dead code.


def _block_graph(joint: Joint, symbols: Collection[sympy.Symbol]) -> Graph:
    graph = joint.convert(symbols)
    if any(node.binds for node in graph.nodes):
        raise NotImplementedError("a size in a block depends on the data")
    for result in graph.outputs[: joint.signature.results]:
        if (node := root_of(result).node) is not None:  # The next checkpoint would keep it, as its input.
            node.origin = replace(node.origin, checkpointed=False)
    return graph


class _Instance:
    """Appends copies of a block's nodes to the graph that calls it."""

    def __init__(self, graph: Graph, outer: Signature, block: Graph, call: _Call, number: int) -> None:
        self._graph, self._outer, self._block, self._signature = graph, outer, block, call.joint.signature
        self._paths, self._hidden, self._number = call.paths, call.hidden, number
        self._copies: dict[Value, Value] = {}
        self._origins: dict[Origin, Origin] = {}

    def forward(self, visible: Mapping[int, Value]) -> list[Value]:
        """`visible` has its other arguments than the hidden weights, by slot."""
        arguments = dict(visible)
        for slot, position in self._hidden.items():
            arguments[slot] = self._graph.inputs[position] = Value(self._block.inputs[slot].type)
        given = [arguments[slot] for slot in sorted(arguments)]
        self._copy(self._block.inputs[: self._signature.arguments], given, backward=False)
        return substitute(self._block.outputs[: self._signature.results], self._copies)

    def backward(self, tangents: Sequence[Value]) -> dict[int, Value]:
        """The gradients of those other arguments."""
        self._copy(self._block.inputs[self._signature.arguments :], tangents, backward=True)
        found = substitute(self._block.outputs[self._signature.results :], self._copies)
        for slot, position in self._hidden.items():
            self._graph.outputs[self._outer.results + position] = found[slot]
        return {slot: x for slot, x in enumerate(found) if x is not None and slot not in self._hidden}

    def _copy(self, inputs: Sequence[Any], given: Sequence[Value], backward: bool) -> None:
        self._copies.update(zip(values_in(inputs), given, strict=True))
        nodes = (node for node in self._block.nodes if node.origin.backward == backward)
        self._graph.nodes += [node.copy(self._copies, self._origin(node)) for node in nodes]

    def _origin(self, node: Node) -> Origin:
        if node.origin not in self._origins:
            module = node.origin.module.replace(*self._paths, 1)
            self._origins[node.origin] = replace(node.origin, module=module, block=self._number)
        return self._origins[node.origin]
