"""What the search for padding needs to know of single operators."""

import torch

from ort_strategy.ir import Node, Value

aten = torch.ops.aten

RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach", "clone", "_to_copy"}
_FINITE = {"add", "sub", "rsub", "mul", "neg", "where", "masked_fill", "expand"}
_FINITE |= {"tanh", "sigmoid", "erf", "gelu", "silu", "relu"}
_LEAST_EPSILON = 1e-20  # The slope of a root there still fits float32.


def name_of(node: Node | None) -> str:
    is_ours = node is not None and getattr(node.op, "namespace", None) in ("aten", "ort_strategy")
    return node.op.overloadpacket.__name__ if node and is_ours else ""


def before_broadcast(x: Value, *, through_casts: bool) -> Value:
    names = ("expand", "_to_copy") if through_casts else ("expand",)
    return before_broadcast(x.node.args[0], through_casts=through_casts) if x.node and name_of(x.node) in names else x


def keeps_finite(node: Node) -> bool:
    """Whether it is pointwise, and has a finite value and slope whatever the operands that can be skipped."""
    # The slope of a root at epsilon overflows float16.
    has_range = all(x.type.dtype != torch.float16 for x in node.inputs)
    match name_of(node):
        case "div":
            return is_positive(node.args[1]) and (has_range or not isinstance(node.args[1], Value))
        case "sqrt" | "rsqrt":
            return is_positive(node.args[0]) and has_range
        case "pow":
            return node.op is aten.pow.Tensor_Scalar and node.args[1] in (2, 3)
    return name_of(node) in _FINITE


def is_positive(x: object) -> bool:
    """Such as the mean square of a row, plus epsilon."""
    if not isinstance(x, Value):
        return isinstance(x, int | float) and x >= _LEAST_EPSILON
    if x.node and name_of(x.node) == "add" and x.node.kwargs.get("alpha", 1) == 1:
        return _is_square(x.node.args[0]) and is_positive(x.node.args[1])
    return x.node is not None and name_of(x.node) == "sqrt" and is_positive(x.node.args[0])


def _is_square(x: object) -> bool:
    """Or a sum or mean of squares."""
    node = x.node if isinstance(x, Value) else None
    if node and name_of(node) in ("mean", "sum"):
        return _is_square(node.args[0])
    return node is not None and node.op is aten.pow.Tensor_Scalar and node.args[1] == 2
