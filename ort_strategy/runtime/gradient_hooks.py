"""Refuses to show the user part of a gradient.

A result that the graph also uses itself gets gradient from both sides, but autograd sees only the outer one.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Signature, Value, values_in
from ort_strategy.runtime.input_hooks import OUR_HOOK, hook_table
from ort_strategy.torch_compat.private import current_graph_task_id, execution_engine
from ort_strategy.torch_compat.stacks import inputs_of_grad

# These hook every output to learn that backward has begun, and do not look at the gradient.
_FRAMEWORKS = ("torch.distributed.", "lightning.", "lightning_fabric.", "deepspeed.")

InnerUses = Mapping[int, tuple[int, ...]]
"""For each differentiable result that leads to or follows from another within the graph, those that it leads to."""
Arrivals = set[tuple[int, int]]
"""A pass of the autograd engine, and the position of a result whose gradient it has found."""


def inner_uses(forward: Graph, signature: Signature) -> InnerUses:
    leads_to: defaultdict[Value, set[int]] = defaultdict(set)
    for position in signature.differentiable:
        leads_to[forward.outputs[position]].add(position)
    for node in reversed(forward.nodes):
        carriers = [value for value in values_in(node.outputs) if value.type.dtype.is_floating_point]
        if node.op is not torch.ops.aten.detach.default:
            for value in node.inputs:
                leads_to[value].update(*(leads_to[carrier] for carrier in carriers))
    uses = {position: leads_to[forward.outputs[position]] - {position} for position in signature.differentiable}
    reached = set().union(*uses.values())
    return {position: tuple(later) for position, later in uses.items() if later or position in reached}


class GradientHooks:
    """What observes the gradients of one call's results. Hooks outlive their tensor, and so does our hold on them."""

    def __init__(self, inner_uses: InnerUses) -> None:
        self._inner_uses = inner_uses
        self._arrived: Arrivals = set()
        self._tables: dict[int, tuple[weakref.ref[torch.Tensor], dict[Any, Any]]] = {}

    def start(self, results: Sequence[Any]) -> None:
        references = {position: weakref.ref(results[position]) for position in self._inner_uses}
        for position in self._inner_uses:
            result = results[position]
            hooks = hook_table(result)  # It must not lead back to `self`, which holds it.
            hooks[OUR_HOOK] = _Arrival(_note_arrival, self._inner_uses, references, self._arrived, position)
            self._tables[position] = references[position], hooks

    def check(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Call it as the graph's backward starts."""
        self._arrived.clear()
        for position, (reference, hooks) in self._tables.items():
            is_retained = (result := reference()) is not None and result.retains_grad
            is_hooked = len(hooks) > 1 and not all(
                key == OUR_HOOK or _is_framework(hook) for key, hook in hooks.items()
            )
            if (is_retained or is_hooked) and any(gradients[each] is not None for each in self._inner_uses[position]):
                raise _partial_gradient("retain_grad() or a hook was set on")


class _Arrival(functools.partial[None]):
    __torch_unserializable__ = True  # Pickling the result then drops the hook without a warning.


def _note_arrival(
    inner_uses: InnerUses,
    results: Mapping[int, weakref.ref[torch.Tensor]],
    arrived: Arrivals,
    position: int,
    gradient: torch.Tensor | None,
) -> None:
    if gradient is not None:
        for wanted in inputs_of_grad():
            if any(wanted is results[used]() and position in later for used, later in inner_uses.items()):
                raise _partial_gradient("autograd.grad() was asked for the gradient of")
        # A GPU's thread cannot see that call. There it shows in gradients that arrive for a backward that never runs.
        arrived.add((current_graph_task_id(), position))
        if len(arrived) > 1:
            check = functools.partial(_refuse_if_partial, inner_uses, arrived)
            execution_engine.queue_callback(check)


def _refuse_if_partial(inner_uses: InnerUses, arrived: Arrivals) -> None:
    if any((task, later) in arrived for task, used in arrived for later in inner_uses[used]):
        arrived.clear()
        raise _partial_gradient("autograd.grad() may have been asked for the gradient of")


def _is_framework(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_FRAMEWORKS)


def _partial_gradient(what_happened_to: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what_happened_to} a tensor that an exported graph both returns and uses, so it would miss the gradient of "
        "the inner use. Leave the module that makes or uses this tensor in torch: name it in Options(exclude=...) or "
        "ORT_STRATEGY_EXCLUDE."
    )
