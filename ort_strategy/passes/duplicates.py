"""Merges forward operators that compute the same, such as autocast's cast of one input for each of three layers."""

from collections.abc import Hashable
from typing import Any

import torch

from ort_strategy.ir import Graph, Node, values_in
from ort_strategy.ir.graph import exact, leaves
from ort_strategy.ir.layout import root_of
from ort_strategy.passes.predicates import is_pointwise
from ort_strategy.torch_compat.operators import is_view

aten = torch.ops.aten


def merge_duplicates(graph: Graph) -> None:
    """On a joint graph, so that backward is left one copy to save. Results keep memory of their own."""
    returned = set(map(root_of, values_in(graph.outputs)))
    first: dict[Hashable, Node] = {}

    def rule(node: Node) -> Any:
        is_plain = (
            is_pointwise(node) or is_view(node.op) or node.op in (aten.scalar_tensor.default, aten.sum.dim_IntList)
        )
        # Merging across checkpoints would keep alive what they are there to drop.
        if not is_plain or node.origin.backward or node.origin.checkpointed or node.op.namespace != "aten":
            return None
        if any(root_of(value) in returned for value in values_in(node.outputs)):
            return None
        arguments = map(exact, leaves((node.args, node.kwargs)))
        earlier = first.setdefault(
            (node.op, *node.kwargs, *arguments, *(x.type for x in values_in(node.outputs))), node
        )
        return None if earlier is node else earlier.outputs

    graph.rewrite(rule)
