"""How much arithmetic ATen nodes do."""

from collections.abc import Iterable

from ort_strategy.diagnostics.arithmetic import Count, operations
from ort_strategy.ir.graph import Node, Value, values_in


def operations_of(nodes: Iterable[Node]) -> Count:
    return sum(map(_operations, nodes))


def _operations(node: Node) -> Count:
    name = getattr(getattr(node.op, "overloadpacket", None), "__name__", "")
    operands = [x.type.shape if isinstance(x, Value) else () for x in node.args]
    results = values_in(node.outputs)
    return operations(name, operands, results[0].type.shape) if results else 0
