"""Replaces pointwise primitives and reductions by as few calls of the native FusedRows kernel as they allow."""

from collections import defaultdict

from ort_strategy.compiler.fusion.assembly import add_kernel
from ort_strategy.compiler.fusion.combination import combine
from ort_strategy.compiler.fusion.grouping import Group, group_nodes
from ort_strategy.compiler.fusion.preparation import prepare
from ort_strategy.compiler.fusion.translation import Kernel, translate
from ort_strategy.ir import SOURCES, VIEWS, Graph, Node, Value, layout_of, values_in
from ort_strategy.symbolics.builder import Builder

__all__ = ["fuse_rows"]


def fuse_rows(g: Builder) -> None:
    """Rewrite `g.graph` in place. The target must have native kernels."""
    prepare(g)
    graph = g.graph
    steps = _translated(graph)

    # A view must follow its base, which may have moved.
    views: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op in VIEWS:
            views[layout_of(node.output).base].append(node)
    sources = [node for node in graph.nodes if node.op in SOURCES]
    graph.nodes = [view for value in values_in(graph.inputs) for view in views[value]]
    for step in [*sources, *steps]:
        if isinstance(step, Kernel):
            add_kernel(g, step)
        else:
            graph.nodes.append(step)
        graph.nodes += [view for value in values_in(graph.nodes[-1].outputs) for view in views[value]]
    graph.prune()


def _translated(graph: Graph) -> list[Node | Kernel]:
    """Kernels and unfused nodes in order. Going backwards shows which values anything reads from memory."""
    in_memory = {layout_of(value).base for value in values_in(graph.outputs)}
    steps: list[Node | Kernel] = []
    for step in reversed(group_nodes(graph)):
        if not isinstance(step, Group):
            steps.append(step)
            in_memory.update(layout_of(value).base for value in step.inputs)
        elif results := [node.output for node in step.nodes if node.output in in_memory]:
            kernel = combine(translate(step, results))
            steps.append(kernel)
            in_memory.update(layout_of(term.tensor).base for term in kernel.terms if term.tensor is not None)
    return steps[::-1]
