"""How much arithmetic ATen nodes do."""

from collections import Counter
from collections.abc import Iterable

from ort_strategy.diagnostics.flops import Count, operations
from ort_strategy.ir.graph import Node, Value, values_in
from ort_strategy.ir.types import Shape


def operations_of(nodes: Iterable[Node]) -> Count:
    calls = Counter(_call(node, results[0]) for node in nodes if (results := values_in(node.outputs)))
    return sum(repeats * operations(*call) for call, repeats in calls.items())


def _call(node: Node, result: Value) -> tuple[str, tuple[Shape, ...], Shape]:
    name = getattr(getattr(node.op, "overloadpacket", None), "__name__", "")
    return name, tuple(x.type.shape if isinstance(x, Value) else () for x in node.args), result.type.shape
