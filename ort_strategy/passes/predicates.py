"""What an ATen node costs once it is lowered and fused."""

from collections.abc import Mapping

import torch

from ort_strategy.ir import Node, Value, values_in
from ort_strategy.ops.random import DROPOUT_MASK
from ort_strategy.torch_compat.operators import has_tag, is_view

aten = torch.ops.aten

_MADE_FROM_NOTHING = {DROPOUT_MASK, aten.full.default, aten.scalar_tensor.default}


def is_free(node: Node) -> bool:
    return not node.ordered and (is_view(node.op) or node.op in _MADE_FROM_NOTHING)


def is_pointwise(node: Node) -> bool:
    return not node.ordered and (has_tag(node.op, torch.Tag.pointwise) or node.op is aten._to_copy.default)


def is_only_fused(value: Value, users: Mapping[Value, list[Node]]) -> bool:
    """Whether backward uses `value` only pointwise, or in sums."""
    return all(
        all(is_only_fused(view, users) for view in values_in(user.outputs))
        if is_view(user.op)
        else not user.origin.backward or is_pointwise(user) or user.op is aten.sum.dim_IntList
        for user in users[value]
    )
