"""Finds the calls of modules that do the same in Dynamo's graph, and makes them calls of one subgraph."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ort_strategy.torch_compat.aot import module_like
from ort_strategy.torch_compat.dynamo import inputs_of
from ort_strategy.torch_compat.private import CHECKPOINT_CONTEXT, tag_activation_checkpoint
from ort_strategy.torch_compat.shapes import expression_of

_LEAST_NODES_SPARED = 32  # A trace of its own has a fixed cost.


@dataclass(frozen=True)
class Segment:
    """The nodes of one call, which follow each other in the graph."""

    nodes: Sequence[fx.Node]
    module: str
    """Dynamo's path to what is called."""

    @functools.cached_property
    def inputs(self) -> list[fx.Node]:
        return inputs_of(self.nodes)

    @functools.cached_property
    def outputs(self) -> list[fx.Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]


def outline(module: fx.GraphModule, wrap: Callable[[fx.GraphModule, str], nn.Module]) -> fx.GraphModule | None:
    """A copy in which each repeated segment is a call, or None if there is none.

    `wrap` is given a subgraph and the path of its first call. Its result takes the path of a call, and then the inputs.
    """
    blocks, calls = {}, dict[fx.Node, tuple[str, Segment]]()
    for number, segments in enumerate(_repeats(module)):
        blocks[f"block_{number}"] = wrap(_subgraph(module, segments[0]), segments[0].module)
        calls |= {segment.nodes[0]: (f"block_{number}", segment) for segment in segments}
    if not calls:
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    outlined = {node for _, segment in calls.values() for node in segment.nodes}
    for node in module.graph.nodes:
        if node in calls:
            name, segment = calls[node]
            results = graph.call_module(name, (segment.module, *map(copies.__getitem__, segment.inputs)))
            copies |= {x: graph.call_function(operator.getitem, (results, i)) for i, x in enumerate(segment.outputs)}
        elif node not in outlined:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return module_like(module, _attributes(module, graph, blocks), graph)


def _repeats(module: fx.GraphModule) -> Iterator[list[Segment]]:
    """The outermost calls that are alike. Where a call is like no other, those inside it are tried."""
    pending: list[Sequence[fx.Node]] = [[x for x in module.graph.nodes if x.op not in ("placeholder", "output")]]
    describe = _Describer(module)
    for depth in itertools.count():
        by_size = defaultdict(list)
        for segment in (each for nodes in pending for each in _calls_at(depth, nodes)):
            by_size[len(segment.nodes)].append(segment)
        if not by_size:
            return
        pending = []
        for segments in by_size.values():
            alike = defaultdict(list)
            for segment in segments:
                alike[describe(segment) if len(segments) > 1 else None].append(segment)
            for group in alike.values():
                if (len(group) - 1) * _size(module, group[0]) >= _LEAST_NODES_SPARED and all(
                    map(_can_be_called, group)
                ):
                    yield group
                elif _caller(group[0].nodes[0], depth) is not None:
                    pending += [segment.nodes for segment in group]


def _calls_at(depth: int, nodes: Sequence[fx.Node]) -> Iterator[Segment]:
    for caller, group in itertools.groupby(nodes, functools.partial(_caller, depth=depth)):
        if caller is not None:
            yield Segment(list(group), caller[1])
        else:
            yield from _checkpoints(list(group))


def _caller(node: fx.Node, depth: int) -> tuple[str, str] | None:
    """Which call of which module it belongs to."""
    calls = itertools.islice((node.meta.get("nn_module_stack") or {}).items(), depth, None)
    return next(((call, path) for call, (path, _) in calls), None)


def _checkpoints(nodes: list[fx.Node]) -> Iterator[Segment]:
    """A layer that its parent checkpoints is one node of the parent's, between its body and its results."""
    for position, node in enumerate(nodes):
        if node.target is tag_activation_checkpoint and position and nodes[position - 1] is node.args[0]:
            results = itertools.takewhile(node.users.__contains__, nodes[position + 1 :])
            yield Segment([nodes[position - 1], node, *results], "")


def _can_be_called(segment: Segment) -> bool:
    """A size that depends on data, or a float that varies, has a symbol which each call would need afresh.

    And a block is traced with inputs that share no memory.
    """
    examples: list[Any] = [x.meta.get("example_value") for x in (*segment.inputs, *segment.nodes)]
    given = [x for x in examples[: len(segment.inputs)] if getattr(x, "layout", None) is torch.strided]
    return (
        len({StorageWeakRef(x.untyped_storage()) for x in given}) == len(given)
        and not any(node.meta.get("unbacked_bindings") for node in segment.nodes)
        and not any(isinstance(x, torch.SymFloat) for x in examples)
        and all(isinstance(x, torch.Tensor | torch.SymInt) for x in examples[: len(segment.inputs)])
        # A node that selects early has no example.
        and all(isinstance(x.meta.get("example_value"), torch.Tensor) for x in segment.outputs)
    )


def _size(module: fx.GraphModule, segment: Segment) -> int:
    return len(segment.nodes) + sum(
        len(held.graph.nodes)
        for node in segment.nodes
        if node.op == "get_attr" and isinstance(held := _held(module, node), fx.GraphModule)
    )


class _Describer:
    """Segments with equal descriptions do the same with inputs of the same shapes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._subgraphs: dict[fx.GraphModule, Hashable] = {}

    def __call__(self, segment: Segment) -> Hashable:
        outputs = tuple(map(segment.nodes.index, segment.outputs))
        examples = (x.meta.get("example_value") for x in segment.inputs)
        shapes = tuple(tuple(map(expression_of, getattr(x, "shape", ()))) for x in examples)
        return self._nodes(self._module, segment.inputs, segment.nodes), shapes, outputs

    def _nodes(self, owner: fx.GraphModule, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> Hashable:
        positions: dict[fx.Node, Any] = {x: _Position(i) for i, x in enumerate((*inputs, *nodes))}
        # Their text tells 1 from 1.0, and a slice has no hash.
        arguments = repr([fx.map_arg((node.args, node.kwargs), positions.__getitem__) for node in nodes])
        return tuple(self._target(owner, node) for node in nodes), arguments

    def _target(self, owner: fx.GraphModule, node: fx.Node) -> Hashable:
        if node.op not in ("get_attr", "call_module"):
            return node.op, None if node.op == "placeholder" else node.target
        if not isinstance(held := _held(owner, node), fx.GraphModule):
            return id(held)
        if held not in self._subgraphs:
            context = held.meta.get(CHECKPOINT_CONTEXT)
            self._subgraphs[held] = self._nodes(held, [], list(held.graph.nodes)), context
        return self._subgraphs[held]


class _Position(int):
    def __repr__(self) -> str:
        return f"%{int(self)}"


def _subgraph(module: fx.GraphModule, segment: Segment) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {x: graph.placeholder(x.name) for x in segment.inputs}
    for node in segment.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[x] for x in segment.outputs))
    return fx.GraphModule(_attributes(module, graph, {}), graph)


def _attributes(module: fx.GraphModule, graph: fx.Graph, added: dict[str, Any]) -> dict[str, Any]:
    named = (x for x in graph.nodes if x.op in ("get_attr", "call_module") and x.target not in added)
    return {node.target: _held(module, node) for node in named} | added


def _held(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)
