"""Divides a graph's arguments by when backward is done with them."""

from ort_strategy.ir import Graph, Node, Signature, Value, numel
from ort_strategy.passes.partition import Backward
from ort_strategy.runtime.plan import Stage


def gradient_stages(forward: Graph, backward: Backward, signature: Signature, least_bytes: int) -> list[Stage]:
    """In the order in which their gradients are ready. Empty if they are too small to be worth dividing."""
    gradients = backward.graph.outputs
    times: dict[Node | None, int] = {node: time for time, node in enumerate(backward.graph.nodes)}
    saved = {value: position for position, value in enumerate(forward.outputs[signature.results :])}
    ready = sorted((times.get(x.node, -1), position) for position, x in enumerate(gradients) if isinstance(x, Value))
    groups: list[list[int]] = []
    size = least_bytes
    for _, position in ready:
        if size >= least_bytes:
            groups.append([])
            size = 0
        groups[-1].append(position)
        size += fixed_bytes(gradients[position])
    stages = [
        Stage(tuple(group), tuple(saved[forward.inputs[i]] for i in group if forward.inputs[i] in saved))
        for group in groups
    ]
    return stages if len(stages) > 1 else []


def fixed_bytes(value: Value) -> int:
    """Zero if its size varies, as no parameter's does."""
    count = numel(value.type.shape)
    return count * value.type.dtype.itemsize if isinstance(count, int) else 0
