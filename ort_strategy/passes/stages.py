"""Divides a graph's arguments by when backward is done with them."""

from ort_strategy.ir import Graph, Node, Signature, Value, numel
from ort_strategy.passes.partition import Backward
from ort_strategy.runtime.plan import Stage

_LEAST_BYTES = 8 * 2**20  # Each stage is a node of autograd, which costs tens of microseconds.


def gradient_stages(forward: Graph, backward: Backward, signature: Signature) -> list[Stage]:
    """In the order in which their gradients are ready. Empty if they are too small to be worth dividing."""
    gradients = backward.graph.outputs
    times: dict[Node | None, int] = {node: time for time, node in enumerate(backward.graph.nodes)}
    saved = {value: position for position, value in enumerate(forward.outputs[signature.results :])}
    ready = sorted((times.get(x.node, -1), position) for position, x in enumerate(gradients) if isinstance(x, Value))
    groups: list[list[int]] = []
    size = _LEAST_BYTES
    for _, position in ready:
        if size >= _LEAST_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(position)
        count = numel(gradients[position].type.shape)
        size += count * gradients[position].type.dtype.itemsize if isinstance(count, int) else 0
    stages = [
        Stage(tuple(group), tuple(saved[forward.inputs[i]] for i in group if forward.inputs[i] in saved))
        for group in groups
    ]
    return stages if len(stages) > 1 else []
