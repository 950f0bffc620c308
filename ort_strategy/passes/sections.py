"""Cuts an ATen graph at its repeated blocks, so that the sections which are alike can share one plan.

A cut comes just before a block's first product, whose operands are in memory anyway. So little fusion is lost.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ort_strategy.ir import Graph, Node, TensorType, Value, values_in
from ort_strategy.ir.arithmetic import operations_of
from ort_strategy.ir.graph import exact
from ort_strategy.ir.layout import root_of
from ort_strategy.passes.predicates import is_free, is_pointwise

aten = torch.ops.aten

_PLAIN = (int, float, complex, str, torch.device, sympy.Basic)

_log = logging.getLogger("ort_strategy.blocks")


@dataclass(frozen=True)
class Section:
    """A stretch of a graph, whose nodes and values it shares. It has its own place for each view that it needs."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    """Those of the whole graph."""
    passed: list[Value]
    """What later sections read."""
    gradients: int
    """How many of the last inputs follow from incoming gradients."""
    structure: int
    """Sections of one graph that have the same number do the same with inputs of the same types."""

    def extract(self, given: Sequence[TensorType]) -> Graph:
        """A graph of its own, for inputs of the `given` types. They differ from the traced ones only in their order."""
        graph = Graph.extract(self.inputs, self.nodes, [*self.outputs, *self.passed])
        nodes, graph.nodes, graph.gradients, as_traced = graph.nodes, [], self.gradients, {}
        for position, (traced, stored) in enumerate(zip(graph.inputs[:], given, strict=True)):
            if stored.order != traced.type.order:
                graph.inputs[position] = x = Value(stored)
                # Lowering makes this a copy only for an operator that is left in torch.
                as_traced[traced] = graph.add(aten.clone.default, [x], [traced.type], nodes[0].origin).output
        graph.nodes += nodes
        graph.reconnect(as_traced)
        return graph


def sections_of(graph: Graph) -> list[Section]:
    """In order, or none if no two would be alike."""
    runs = _runs(graph)
    if len(runs) < 3:
        return []
    cutter = _Cutter(graph, runs)
    sections = list(map(cutter.section, runs))
    repeats = Counter(section.structure for section in sections)
    if len(repeats) == len(sections) or not _can_run_apart(sections):
        _log.info("Repeated blocks are compiled one by one: they differ, or cannot run apart")
        return []
    kept: list[Section] = []
    for is_repeated, group in itertools.groupby(
        zip(sections, runs, strict=True), lambda x: repeats[x[0].structure] > 1
    ):
        alike, their_runs = zip(*group, strict=True)
        kept += alike if is_repeated else [cutter.section([node for run in their_runs for node in run])]
    return kept


def _runs(graph: Graph) -> list[list[Node]]:
    """The nodes that do work, with a new run at each block's first product."""
    runs: list[list[Node]] = [[]]
    index_of: dict[Node, int] = {}
    blocks: set[int | None] = {None}
    read, sizes_known_in = {value for node in graph.nodes for value in node.inputs}, 0
    for node in itertools.filterfalse(_is_remade, graph.nodes):
        if node.origin.block not in blocks and operations_of([node]) != 0:
            blocks.add(node.origin.block)
            runs[-1], moved = _without_preparation(runs[-1], node.origin.block)
            index_of.update(dict.fromkeys(moved, len(runs)))
            runs.append(moved)
        index = current = len(runs) - 1
        if is_pointwise(node) or node.op is aten.sum.dim_IntList:
            # It joins its operands, with which it may fuse, unless its result would then be kept for long.
            earliest = max(map(index_of.__getitem__, _makers(node)), default=-1)
            is_kept_no_longer = earliest == current - 1 or read.isdisjoint(node.outputs)
            index = earliest if is_kept_no_longer and earliest >= sizes_known_in else current
        sizes_known_in = index if node.binds else sizes_known_in
        index_of[node] = index
        runs[index].append(node)
    return list(filter(None, runs))


def _without_preparation(run: list[Node], block: int | None) -> tuple[list[Node], list[Node]]:
    """Splits off what `block` makes from the graph's inputs alone, such as an activation that it needs again."""
    movable: set[Node] = set()
    for node in run:
        if node.origin.block == block and not node.ordered and movable.issuperset(_makers(node)):
            movable.add(node)
    for node in reversed(run):
        if node not in movable:
            movable.difference_update(_makers(node))
    return [node for node in run if node not in movable], [node for node in run if node in movable]


def _makers(node: Node) -> set[Node]:
    """The nodes that put its operands in memory."""
    return {value.node for value in _ancestry(node.inputs)[0] if value.node}


def _is_remade(node: Node) -> bool:
    """Whether each section that needs its result has the node itself. Lowering reads an input in place of its clone."""
    return is_free(node) or (node.op is aten.clone.default and root_of(node.args[0]).node is None)


def _ancestry(values: Iterable[Value]) -> tuple[list[Value], set[Node]]:
    """The values in memory that these are made from at no cost, and the nodes that make them so."""
    stored, free, pending = [], set(), list(values)
    while pending:
        if (node := (value := pending.pop()).node) is None or not _is_remade(node):
            stored.append(value)
        elif node not in free:
            free.add(node)
            pending += node.inputs
    return stored, free


class _Cutter:
    def __init__(self, graph: Graph, runs: list[list[Node]]) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._gradients = graph.downstream_of_gradients()
        self._last, self._structures = runs[-1][-1], dict[Hashable, int]()
        # An output leaves the section that has its memory, so that views of it still share that.
        self._outputs: dict[Node, list[Value]] = {}
        for value in dict.fromkeys(values_in(graph.outputs)):
            maker = root_of(value).node
            self._outputs.setdefault(self._last if maker is None or _is_remade(maker) else maker, []).append(value)
        self._readers: dict[Value, set[Node]] = {}
        for node in itertools.chain.from_iterable(runs):
            for value in _ancestry([*node.inputs, *self._outputs.get(node, ())])[0]:
                self._readers.setdefault(value, set()).add(node)

    def section(self, run: list[Node]) -> Section:
        outputs = [value for node in run for value in self._outputs.get(node, ())]
        read, free = _ancestry([*(value for node in run for value in node.inputs), *outputs])
        own = set(run)
        inputs = sorted(dict.fromkeys(x for x in reversed(read) if x.node not in own), key=self._gradients.__contains__)
        passed = [x for node in run for x in values_in(node.outputs) if not own.issuperset(self._readers.get(x, ()))]
        nodes = sorted(own | free, key=self._positions.__getitem__)
        gradients = sum(x in self._gradients for x in inputs)
        description = _describe(inputs, nodes, (outputs, passed)), gradients
        structure = self._structures.setdefault(description, len(self._structures))
        return Section(inputs, nodes, outputs, passed, gradients, structure)


def _describe(inputs: list[Value], nodes: list[Node], results: Any) -> Hashable:
    numbers = {value: number for number, value in enumerate(inputs)}

    def describe(item: Any) -> Hashable:
        if (kind := type(item)) is Value:
            return Value, numbers.setdefault(item, len(numbers))
        if kind is int:
            return item
        if isinstance(item, (list, tuple)):
            return kind, *map(describe, item)
        if isinstance(item, dict):
            return dict, *item, *map(describe, item.values())
        return exact(item) if isinstance(item, _PLAIN) else (id, id(item))

    calls = tuple((x.op, x.ordered, x.binds, describe(x.args), describe(x.kwargs), describe(x.outputs)) for x in nodes)
    return calls, tuple(x.type for x in numbers), describe(results)


def _can_run_apart(sections: list[Section]) -> bool:
    """A value that is passed on loses its gaps. And an output's view may need a size that a later section finds out."""
    are_dense = all(value.type.dense for section in sections for value in section.passed)
    last_to_bind = max((i for i, each in enumerate(sections) if any(node.binds for node in each.nodes)), default=0)
    return are_dense and all(root_of(x) is x for section in sections[:last_to_bind] for x in section.outputs)
