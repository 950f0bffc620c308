"""Keeps the weights of repeated blocks out of the trace around them, whose time would grow with their number."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn

from ort_strategy.torch_compat.shapes import expression_of, layout_expressions


class HiddenWeight(str):
    """Stands in a weight's place among the inputs. AOTAutograd passes a string on untouched."""

    position: int
    tensor: torch.Tensor
    kind: Hashable


class WeightsNeeded(Exception):
    """The trace around a block has to see its weights."""


def is_plain(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and not (
        x.is_nested or x.is_conj() or x.is_neg() or expression_of(x.storage_offset())
    )


def kind_of(x: Any) -> Hashable:
    """A block is traced once for inputs of the same kinds."""
    if not isinstance(x, torch.Tensor):
        return expression_of(x)
    return is_plain(x) and (x.dtype, x.device, x.requires_grad, layout_expressions(x))


def is_fixed_weight(placeholder: fx.Node, given: Any) -> bool:
    """Whether it is a plain parameter, none of whose sizes is a symbol."""
    return type(given) is nn.Parameter and all(type(size) is int for size in placeholder.meta["example_value"].shape)


def hide_weights(outlined: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with a stand-in for each parameter that only one call of a block reads.

    Each call keeps its first trainable one, or autograd might see no reason to go back through it.
    A call that continues the one before it is told so, since the trace may then do without it altogether.
    """
    positions = {node: position for position, node in enumerate(outlined.graph.find_nodes(op="placeholder"))}

    def is_own_weight(node: Any) -> bool:
        return node in positions and len(node.users) == 1 and is_fixed_weight(node, inputs[positions[node]])

    traced = list(inputs)
    for call in outlined.graph.find_nodes(op="call_module"):
        own = {slot: positions[node] for slot, node in enumerate(call.args[1:]) if is_own_weight(node)}
        kept = next((position for position in own.values() if inputs[position].requires_grad), None)
        for position in set(own.values()) - {kept}:
            traced[position] = weight = HiddenWeight(position)
            weight.position, weight.tensor, weight.kind = position, inputs[position], kind_of(inputs[position])
        if (carried := _carried_slot(call, own)) is not None:
            call.kwargs = {"carried": carried, "weights": own}
    return traced


def _carried_slot(call: fx.Node, weights: Collection[int]) -> int | None:
    """Where `call` takes the only result of the call just before it, if nothing else differs but their `weights`."""
    result, last = call.prev, call.prev.prev
    if (last.op, last.target) != (call.op, call.target) or (*last.users, *result.users) != (result, call):
        return None
    pairs = enumerate(zip(last.args[1:], call.args[1:], strict=True))
    changed = [slot for slot, (old, new) in pairs if new is not old and slot not in weights]
    return changed[0] if len(changed) == 1 and call.args[1 + changed[0]] is result else None
