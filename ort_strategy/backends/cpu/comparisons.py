"""Has the row kernel compare integers with positions, as `one_hot` and `tril` do. Stock operators take one thread."""

import torch

from ort_strategy.ir import Node, OnnxOp, Prim, Value, layout_of
from ort_strategy.ops import Builder, Tensor

_EXACT_IN_FLOAT32 = 2**24


def compare_positions_as_floats(g: Builder) -> None:
    """The other operand may be rounded, but only where it lies beyond every position."""

    def rule(node: Node) -> Value | None:
        if node.op not in (Prim.EQ, Prim.LT, Prim.LE) or not any(map(_are_few_positions, node.args)):
            return None
        left, right = (x.to(torch.float32) for x in node.args)
        return left.eq(right) if node.op is Prim.EQ else left < right if node.op is Prim.LT else left <= right

    g.rewrite(rule)


def _are_few_positions(x: Tensor) -> bool:
    node = layout_of(x).base.node
    if node is None or node.op != OnnxOp("Range") or x.dtype != torch.int64:
        return False
    (start, _, step), (count,) = node.args, node.output.type.shape
    return start.is_full_of(0) and step.is_full_of(1) and isinstance(count, int) and count < _EXACT_IN_FLOAT32
