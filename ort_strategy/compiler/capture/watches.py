"""Refuses to show the user part of a gradient.

A result that the graph also uses itself gets gradient from both sides, but autograd sees only the outer one.
"""

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from ort_strategy.compiler.capture.aot import Signature
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Value, values_in

# These hook every output to learn that backward has begun, and do not look at the gradient.
_FRAMEWORKS = ("torch.distributed.", "lightning.", "lightning_fabric.", "deepspeed.")
_OURS = -1  # torch numbers hooks from zero.


def inner_uses(forward: Graph, signature: Signature) -> dict[int, tuple[int, ...]]:
    """For each differentiable result that leads to others within the graph, their positions."""
    leads_to: defaultdict[Value, set[int]] = defaultdict(set)
    for position in signature.differentiable:
        leads_to[forward.outputs[position]].add(position)
    for node in reversed(forward.nodes):
        carriers = [value for value in values_in(node.outputs) if value.type.dtype.is_floating_point]
        if node.op is not torch.ops.aten.detach.default:
            for value in node.inputs:
                leads_to[value].update(*(leads_to[carrier] for carrier in carriers))
    uses = {position: leads_to[forward.outputs[position]] - {position} for position in signature.differentiable}
    return {position: tuple(later) for position, later in uses.items() if later}


class Watch:
    """What observes the gradients of one call's results. Hooks outlive their tensor, and so does our hold on them."""

    def __init__(self, inner_uses: Mapping[int, tuple[int, ...]]) -> None:
        self._arrivals = _Arrivals(inner_uses)
        self._observers: dict[int, tuple[weakref.ref[torch.Tensor], dict[Any, Any]]] = {}

    def start(self, results: Sequence[Any]) -> None:
        for position in {each for used, later in self._arrivals.inner_uses.items() for each in (used, *later)}:
            result, hook = results[position], functools.partial(self._arrivals.note, position)
            # The table that the first `register_hook` would make.
            hooks = result._backward_hooks = OrderedDict({_OURS: unserializable_hook(hook)})
            result.grad_fn._register_hook_dict(result)
            self._observers[position] = weakref.ref(result), hooks

    def check(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Call it as the graph's backward starts."""
        self._arrivals.pending.clear()
        for position, later in self._arrivals.inner_uses.items():
            if self._is_observed(position) and any(gradients[each] is not None for each in later):
                raise _partial_gradient("retain_grad() or a hook was set on")

    def _is_observed(self, position: int) -> bool:
        reference, hooks = self._observers[position]
        if (result := reference()) is not None and result.retains_grad:
            return True
        return not all(key == _OURS or _is_framework(hook) for key, hook in hooks.items())


@dataclass(frozen=True)
class _Arrivals:
    """Gradients that reach the results while the graph's backward never runs were what `autograd.grad` wanted."""

    inner_uses: Mapping[int, tuple[int, ...]]
    pending: set[tuple[int, int]] = field(default_factory=set)
    """A pass of the autograd engine, and the position of a result."""

    def note(self, position: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.pending.add((torch._C._current_graph_task_id(), position))
            if self._are_partial():
                torch.autograd.Variable._execution_engine.queue_callback(self._refuse_if_pending)

    def _are_partial(self) -> bool:
        return any(
            (task, later) in self.pending for task, used in self.pending for later in self.inner_uses.get(used, ())
        )

    def _refuse_if_pending(self) -> None:
        if self._are_partial():
            self.pending.clear()
            raise _partial_gradient("autograd.grad() may have been asked for the gradient of")


def _is_framework(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_FRAMEWORKS)


def _partial_gradient(what_happened_to: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what_happened_to} a tensor that an exported graph both returns and uses, so it would miss the gradient of "
        "the inner use. Leave the module that makes or uses this tensor in torch: name it in Options(exclude=...) or "
        "ORT_STRATEGY_EXCLUDE."
    )
