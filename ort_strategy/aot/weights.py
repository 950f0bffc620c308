"""Keeps the weights of repeated blocks out of the trace around them, whose time would grow with their number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn


class HiddenWeight(str):
    """Stands in a weight's place among the inputs. AOTAutograd passes a string on untouched."""

    position: int
    tensor: torch.Tensor


class WeightsNeeded(Exception):
    """The trace around a block has to see its weights."""


def is_fixed_weight(placeholder: fx.Node, given: Any) -> bool:
    """Whether it is a plain parameter, none of whose sizes is a symbol."""
    return type(given) is nn.Parameter and all(type(size) is int for size in placeholder.meta["example_value"].shape)


def hide_weights(outlined: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with a stand-in for each parameter that only one call of a block reads.

    Each call keeps its first trainable one, or autograd might see no reason to go back through it.
    """
    positions = {node: position for position, node in enumerate(outlined.graph.find_nodes(op="placeholder"))}

    def is_own_weight(node: fx.Node) -> bool:
        return node in positions and len(node.users) == 1 and is_fixed_weight(node, inputs[positions[node]])

    traced = list(inputs)
    for call in outlined.graph.find_nodes(op="call_module"):
        own = [positions[node] for node in call.all_input_nodes if is_own_weight(node)]
        kept = next((position for position in own if inputs[position].requires_grad), None)
        for position in set(own) - {kept}:
            traced[position] = weight = HiddenWeight(position)
            weight.position, weight.tensor = position, inputs[position]
    return traced
