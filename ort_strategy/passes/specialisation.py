"""Prunes a backward graph to the results that received a gradient.

Filling the others with zeros would cost their size, give an unused head a zero gradient where eager gives None,
and turn an infinite activation into NaN.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.ir import Graph, Node, Value, map_arguments, values_in
from ort_strategy.passes.partition import Backward

aten = torch.ops.aten


def specialise(backward: Backward, present: Sequence[bool]) -> Graph:
    """A copy of the graph that takes the saved values, then only the gradients that are `present`."""
    graph = Graph.extract(backward.graph.inputs, backward.graph.nodes, backward.graph.outputs)
    tangents = graph.inputs[backward.saved :]
    flowing = set(tangents)
    """Every value that depends on a gradient. Those that depend only on absent ones are absent too."""
    absent = {tangent for tangent, is_present in zip(tangents, present, strict=True) if not is_present}

    def prune(node: Node) -> Value | Sequence[Any] | None:
        gradients = flowing.intersection(node.inputs)
        if not gradients:
            return None
        flowing.update(values_in(node.outputs))
        if gradients <= absent:
            absent.update(values_in(node.outputs))
            return node.outputs
        if (term := _only_term(node, absent)) is not None:
            return term

        def zeros_if_absent(item: Any) -> Any:
            if not (isinstance(item, Value) and item in absent):
                return item
            shape, dtype, device = list(item.type.shape), item.type.dtype, item.type.device
            return graph.add(aten.full.default, [shape, 0], [item.type], node.origin, dtype=dtype, device=device).output

        if not gradients.isdisjoint(absent):
            node.args, node.kwargs = map_arguments(zeros_if_absent, (node.args, node.kwargs))
        return None

    graph.rewrite(prune)
    graph.inputs = [value for value in graph.inputs if value not in absent]
    graph.gradients = sum(present)
    graph.outputs = [None if value in absent else value for value in graph.outputs]
    graph.prune()
    return graph


def _only_term(node: Node, absent: set[Value]) -> Value | None:
    """Where autograd adds up the gradients of a value that was used twice, the one that is present."""
    if node.op is not aten.add.Tensor or node.kwargs["alpha"] != 1 or absent.isdisjoint(node.inputs):
        return None
    (term,) = (value for value in node.inputs if value not in absent)
    result = node.output.type
    return term if (term.type.dtype, term.type.shape) == (result.dtype, result.shape) else None
