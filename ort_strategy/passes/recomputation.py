"""Saves neither a norm's result nor an activation function's, where backward has what they follow from."""

from dataclasses import replace

import torch

from ort_strategy.ir import Graph, Node, Value, values_in
from ort_strategy.ir.layout import root_of
from ort_strategy.ops.batch_norm import NORMALISE
from ort_strategy.ops.group_norm import NORMALISE_GROUPS
from ort_strategy.ops.registry import user_symbolics
from ort_strategy.passes.partition import is_free, is_only_fused, is_pointwise

aten = torch.ops.aten

_NORMS = {NORMALISE, NORMALISE_GROUPS, aten.native_layer_norm.default}


def repeat_cheap_activations(graph: Graph) -> None:
    """Each costs backward one more pass over it. None is computed from another that must be written out for that."""
    forward, users, redefined = [x for x in graph.nodes if not x.origin.backward], graph.users(), user_symbolics()
    needed = {root_of(value) for node in graph.nodes if node.origin.backward for value in node.inputs}
    at_hand, cheap = needed - _from_checkpoints(forward), set[Node]()
    for node in forward:
        # A norm's other operands are its weights and moments, which its gradient takes too.
        operands = node.inputs[:1] if node.op in _NORMS else node.inputs
        is_cheap = node.op in _NORMS or (is_pointwise(node) and node.op is not aten.sum.dim_IntList) or is_free(node)
        if is_cheap and node.op not in redefined and at_hand.issuperset(operands):
            cheap.add(node)
            result = node.outputs[0]
            if result in needed and not is_only_fused(result, users):
                at_hand.discard(result)
            else:
                at_hand.update(values_in(node.outputs))
    wanted = needed.difference(map(root_of, values_in(graph.outputs)))  # The caller holds a result anyway.
    for node in reversed(forward):
        if node in cheap and node.outputs[0] in wanted:
            node.origin = replace(node.origin, checkpointed=True)
            wanted.update(node.inputs)


def _from_checkpoints(forward: list[Node]) -> set[Value]:
    """The user's checkpoints would have to run early to give these."""
    return {value for node in forward if node.origin.checkpointed for value in values_in(node.outputs)}
