"""Saves a half-precision value for backward as it is, rather than its float32 copy."""

from dataclasses import replace
from typing import Any

import torch

from ort_strategy.ir import HALF_DTYPES, Graph, Node, Value, values_in
from ort_strategy.ir.layout import root_of

aten = torch.ops.aten


def save_halves(graph: Graph) -> None:
    """On a joint graph: backward widens a half again as it loads it, so no float32 copy is saved."""
    returned = set(map(root_of, values_in(graph.outputs)))
    widened: set[Value] = set()
    for node in graph.nodes:
        is_widened = widens(node, HALF_DTYPES) or (node.op is aten.clone.default and root_of(node.args[0]) in widened)
        # An input may be changed before backward, which eager's copy would not show.
        if is_widened and root_of(node.args[0]).node and not node.origin.backward and node.output not in returned:
            node.origin = replace(node.origin, checkpointed=True)
            widened.add(node.output)


def widens(node: Node, halves: Any) -> bool:
    if node.op is not aten._to_copy.default:
        return False
    before, after = node.args[0].type, node.output.type
    return bool(before.dtype in halves and after.dtype == torch.float32 and before.device == after.device)
