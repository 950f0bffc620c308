"""Checkpointed functions that change a buffer, as batch norm does.

Eager changes the buffer again when it recomputes. A pure graph cannot, so such a graph runs in torch.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint


def recomputes_a_change(joint: fx.GraphModule, changes: Mapping[fx.Node, fx.Node]) -> bool:
    """Whether a checkpointed node lies on the way from an input to its new value. `changes` pairs the two."""
    bits = {old: 1 << position for position, old in enumerate(changes)}
    # For each node: the inputs that lead to it, and those that do so through a checkpointed node.
    sources: dict[fx.Node, int] = {}
    recomputed: dict[fx.Node, int] = {}
    for node in joint.graph.nodes:
        sources[node], recomputed[node] = bits.get(node, 0), 0
        for operand in node.all_input_nodes:
            sources[node] |= sources[operand]
            recomputed[node] |= sources[operand] if "recompute" in node.meta else recomputed[operand]
    return any(recomputed[new] & bits[old] for old, new in changes.items())


def as_in_eager(module: fx.GraphModule) -> Callable[..., Any]:
    """`module.forward`, with its checkpoints mended in place.

    Dynamo's own are only fit for tracing. They draw other random numbers when they recompute, and take buffers as
    arguments, which must then not change.
    """
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
                node.target = _checkpoint_of_closure
                part.recompile()
    return module.forward


def _checkpoint_of_closure(
    body: fx.GraphModule, /, *args: Any, use_reentrant: bool | None = None, **settings: Any
) -> Any:
    if use_reentrant is not False:  # That kind cannot differentiate a closure, and always recomputes all of it.
        settings["early_stop"] = False
    if context := body.meta.get("_checkpoint_context_fn"):
        settings["context_fn"] = context
    return checkpoint(functools.partial(body, *args), use_reentrant=False, **settings)
