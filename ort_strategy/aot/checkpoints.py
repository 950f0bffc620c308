"""Checkpointed functions that change a buffer, as batch norm does.

Eager changes the buffer again when it recomputes. A pure graph cannot, so such a graph runs in torch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from ort_strategy.torch_compat.private import CHECKPOINT_CONTEXT, GuardSource, tag_activation_checkpoint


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
    mend_checkpoints(module)
    return module.forward


def mend_checkpoints(module: fx.GraphModule) -> None:
    """Make them run as eager's do.

    Dynamo's own are only fit for tracing. They draw other random numbers when they recompute, and take buffers as
    arguments, which must then not change.
    """
    state = {id(node.meta["example_value"]) for node in module.graph.find_nodes(op="placeholder") if _is_state(node)}
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            checkpoints = part.graph.find_nodes(op="call_function", target=tag_activation_checkpoint)
            for node in checkpoints:
                body, *arguments = node.args
                is_state = [isinstance(x, fx.Node) and id(x.meta.get("example_value")) in state for x in arguments]
                node.target, node.args = _checkpoint_of_closure, (body, is_state, *arguments)
            if checkpoints:
                part.recompile()


def _is_state(placeholder: fx.Node) -> bool:
    """Whether this input belongs to a module or is a global, so that eager's function would just reach for it."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and source.guard_source is not GuardSource.LOCAL and "example_value" in placeholder.meta


def _checkpoint_of_closure(
    body: fx.GraphModule, is_state: Sequence[bool], /, *args: Any, use_reentrant: bool | None = None, **settings: Any
) -> Any:
    """Only arguments are checked for changes, offloaded by hooks, and have their device's random state kept."""
    state = [x if held else None for x, held in zip(args, is_state, strict=True)]
    passed = [None if held else x for x, held in zip(args, is_state, strict=True)]

    def closure(*arguments: Any) -> Any:
        return body(*(kept if held else x for x, kept, held in zip(arguments, state, is_state, strict=True)))

    if use_reentrant is not False:  # That kind cannot differentiate a closure, and always recomputes all of it.
        settings["early_stop"] = False
    if context := body.meta.get(CHECKPOINT_CONTEXT):
        settings["context_fn"] = context
    return checkpoint(closure, *passed, use_reentrant=False, **settings)
