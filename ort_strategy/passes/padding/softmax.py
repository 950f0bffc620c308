"""Attention that is written out, as in `softmax(scores + mask) @ values`. A hidden key's weight is exactly zero."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ort_strategy.ir import Node, Shape, Value, numel, same_shape, same_size
from ort_strategy.ops import Tensor
from ort_strategy.passes.padding import masks
from ort_strategy.passes.padding.operators import RESHAPES, before_broadcast, name_of
from ort_strategy.passes.padding.positions import Positions, restricted

SOFTMAXES = ("_softmax", "_safe_softmax")

_CONSTANTS = {"scalar_tensor": 0, "full": 1}
"""With the position of the number among the arguments."""


class HiddenKeys(NamedTuple):
    visible: Callable[..., Tensor]
    mask: Value
    rank: int
    """Of the scores."""

    def only_visible(self, positions: Positions, shape: Shape, dim: int) -> Positions:
        """In a tensor that has the batch first, and the keys along `dim`."""
        sizes = (1,) * (self.rank - len(self.mask.type.shape)) + self.mask.type.shape
        dims = [each for each, size in ((0, sizes[0]), (dim, sizes[-1])) if size != 1]
        return restricted(positions, shape, dims, self.visible, self.mask, self.rank)


def hidden_keys(softmax: Node, late: Collection[Value]) -> HiddenKeys | None:
    """The one mask that its scores were given, unless that is among the `late` values."""
    scores, rank = softmax.args[0], len(softmax.output.type.shape)
    if name_of(softmax) not in SOFTMAXES or rank < 3 or softmax.args[1] % rank != rank - 1:
        return None
    if name_of(scores.node) == "_to_copy":
        scores = scores.node.args[0]
    if (node := scores.node) is None or torch.float16 in (scores.type.dtype, softmax.args[0].type.dtype):
        return None
    visible: Callable[..., Tensor]
    match name_of(node), node.args:
        case "add", [Value() as a, Value() as b] if node.kwargs.get("alpha", 1) == 1:
            visible, (raw, mask) = masks.unlowered_keys, (a, b) if _is_unmasked(a) else (b, a)
        case "masked_fill", [raw, mask, filler] if _hides(filler):
            visible = masks.unfilled_keys
        case "where", [mask, filler, raw] if _hides(filler):
            visible = masks.unfilled_keys
        case "where", [mask, raw, filler] if _hides(filler):
            visible = masks.kept_keys
        case _:
            return None
    mask = before_broadcast(mask, through_casts=False)
    has_its_type = mask.type.dtype.is_floating_point if name_of(node) == "add" else mask.type.dtype == torch.bool
    return HiddenKeys(visible, mask, rank) if has_its_type and _is_unmasked(raw) and mask not in late else None


def _is_unmasked(scores: Any) -> bool:
    """After an earlier mask, the keys that a later one leaves could be as low as those that it hides."""
    if not isinstance(scores, Value) or (node := scores.node) is None:
        return False
    name = name_of(node)
    is_scaled = name in ("mul", "div") and _number(node.args[1]) is not None
    return name in ("bmm", "tanh") or ((is_scaled or name in RESHAPES) and _is_unmasked(node.args[0]))


def softmax_behind(weights: Value) -> Node | None:
    """The softmax whose zeros they keep, through dropout and the folding of heads into the batch."""
    node, shape = weights.node, weights.type.shape
    if node is None or name_of(node) in SOFTMAXES:
        return node
    name = name_of(node)
    if name == "mul":
        operands = list(node.inputs)
    elif name == "where" and _number(node.args[2]) == 0:
        operands = [node.args[1]]
    else:
        is_plain = name in (*RESHAPES, "expand") and node.op is not torch.ops.aten.view.dtype
        operands = [node.args[0]] if is_plain else []
    alike = (x for x in operands if isinstance(x, Value) and _has_same_matrices(x.type.shape, shape))
    return next(filter(None, map(softmax_behind, alike)), None)


def _has_same_matrices(a: Shape, b: Shape) -> bool:
    return same_shape(a[-2:], b[-2:]) and same_size(numel(a), numel(b))


def _hides(filler: Any) -> bool:
    return (number := _number(filler)) is not None and number < masks.HIDING


def _number(x: Any) -> float | None:
    if isinstance(x, Value):
        return _number(x.node.args[_CONSTANTS[name]]) if x.node and (name := name_of(x.node)) in _CONSTANTS else None
    return x if isinstance(x, int | float) else None
