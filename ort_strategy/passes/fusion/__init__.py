"""Replaces pointwise primitives and reductions by as few row kernels as they allow."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

import torch

from ort_strategy.ir import SOURCES, VIEWS, Graph, Node, Value, layout_of, numel, same_size, values_in
from ort_strategy.ir.types import contiguous_strides
from ort_strategy.ops.builder import Builder
from ort_strategy.passes.fusion.grouping import Group, group_nodes
from ort_strategy.passes.fusion.preparation import prepare
from ort_strategy.passes.fusion.translation import Kernel, translate

__all__ = ["fuse"]


def fuse(g: Builder, add_kernel: Callable[[Kernel], None], deepest_concat: float = math.inf) -> None:
    """Rewrite `g.graph` in place. `add_kernel` appends the node that makes a kernel's results from now on.

    No kernel has more than `deepest_concat` concatenations that each read the one before.
    """
    prepare(g)
    graph = g.graph
    steps = _translated(graph, deepest_concat)

    # A view must follow its base, which may have moved.
    views: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op in VIEWS:
            views[layout_of(node.output).base].append(node)
    sources = [node for node in graph.nodes if node.op in SOURCES]
    graph.nodes = [view for value in values_in(graph.inputs) for view in views[value]]
    for step in [*sources, *steps]:
        if isinstance(step, Kernel):
            add_kernel(step)
        else:
            graph.nodes.append(step)
        graph.nodes += [view for value in values_in(graph.nodes[-1].outputs) for view in views[value]]
    graph.prune()


def _translated(graph: Graph, deepest_concat: float) -> list[Node | Kernel]:
    """Kernels and unfused nodes in order. Going backwards shows which values anything reads from memory."""
    reads = Counter(layout_of(value).base for value in values_in(graph.outputs))
    reshapes = {node.args[0]: node for node in graph.nodes if _reshapes_for_torch(node)}
    steps: list[Node | Kernel] = []
    absorbed: set[Node] = set()
    for step in reversed(group_nodes(graph, deepest_concat)):
        if not isinstance(step, Group):
            steps.append(step)
            reads.update(layout_of(value).base for value in step.inputs)
        elif results := {node.output: node.output for node in step.nodes if reads[node.output]}:
            # The kernel writes any shape, which spares torch a call.
            for value in results.keys() & reshapes.keys():
                if reads[value] == 1:
                    results[value] = reshapes[value].output
                    absorbed.add(reshapes[value])
            kernel = translate(step, results)
            steps.append(kernel)
            reads.update(layout_of(term.tensor).base for term in kernel.terms if term.tensor is not None)
    return [step for step in reversed(steps) if isinstance(step, Kernel) or step not in absorbed]


def _reshapes_for_torch(node: Node) -> bool:
    """Whether `node` only gives another shape to a value that leaves a session."""
    if node.op is not torch.ops.aten.as_strided.default:
        return False
    shape = node.output.type.shape
    is_contiguous = node.args[1:] == (list(shape), list(contiguous_strides(shape)), 0)
    return is_contiguous and same_size(numel(shape), numel(node.args[0].type.shape))
