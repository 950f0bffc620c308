"""Saves neither a norm's result nor an activation function's, where backward has what they follow from."""

from dataclasses import replace

import torch

from ort_strategy.ir import Graph, Node, Value, values_in
from ort_strategy.ir.layout import root_of
from ort_strategy.ops.batch_norm import NORMALISE
from ort_strategy.ops.group_norm import NORMALISE_GROUPS
from ort_strategy.ops.registrations import user_symbolics
from ort_strategy.passes.predicates import is_free, is_only_fused, is_pointwise

aten = torch.ops.aten

_NORMS = {NORMALISE, NORMALISE_GROUPS, aten.native_layer_norm.default}


def repeat_cheap_activations(graph: Graph) -> None:
    """Each costs backward one more pass over it. None is computed from another that must be written out for that."""
    forward, users, redefined = [x for x in graph.nodes if not x.origin.backward], graph.users(), user_symbolics()
    needed = {root_of(value) for node in graph.nodes if node.origin.backward for value in node.inputs}
    at_hand, cheap = {value for value in needed if value.node and not value.node.origin.checkpointed}, set[Node]()
    for node in forward:
        # A norm's other operands are its weights and moments.
        operands = [x for x in (node.inputs[:1] if node.op in _NORMS else node.inputs) if not _is_small_input(x)]
        is_arithmetic = node.op in _NORMS or is_pointwise(node)
        is_cheap = (is_arithmetic and bool(operands)) or (is_free(node) and len(operands) == len(node.inputs))
        if is_cheap and node.op not in redefined and not node.origin.checkpointed and at_hand.issuperset(operands):
            cheap.add(node)
            result = node.outputs[0]
            if result in needed and not is_only_fused(result, users):
                at_hand.discard(result)
            else:
                at_hand.update(values_in(node.outputs))
    wanted = needed.difference(map(root_of, values_in(graph.outputs)))  # The caller holds a result anyway.
    repeated = set[Node]()
    for node in reversed(forward):
        if node in cheap and node.outputs[0] in wanted:
            repeated.add(node)
            wanted.update(node.inputs)

    def mark(node: Node) -> None:
        if node in repeated:
            node.read_instead({x: _copy(graph, x, node) for x in node.inputs if x.node is None})
            node.origin = replace(node.origin, checkpointed=True)

    graph.rewrite(mark)


def _is_small_input(value: Value) -> bool:
    return value.node is None and len(value.type.shape) <= 1


def _copy(graph: Graph, value: Value, reader: Node) -> Value:
    """A weight may change before backward, which eager's saved result would not show. Nothing repeats this copy."""
    origin = replace(reader.origin, checkpointed=False)
    return graph.add(aten.lift_fresh_copy.default, [value], [replace(value.type, dense=True)], origin).output
