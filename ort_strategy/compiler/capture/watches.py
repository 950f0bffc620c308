"""Refuses to show a hook part of a gradient.

A result that the graph also uses itself gets gradient from both sides, but autograd sees only the outer one.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.compiler.capture.aot import Signature
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Value, values_in

# These hook every output to learn that backward has begun, and do not look at the gradient.
_FRAMEWORKS = ("torch.distributed.", "lightning.", "lightning_fabric.", "deepspeed.")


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


@dataclass(frozen=True)
class Watch:
    """What observes one result's gradient. Its hooks outlive the tensor, and so does our hold on them."""

    result: "weakref.ref[torch.Tensor]"
    hooks: dict[int, Any]
    leads_to: tuple[int, ...]

    @classmethod
    def start(cls, result: torch.Tensor, leads_to: tuple[int, ...]) -> "Watch":
        # The table that the first `register_hook` would make.
        hooks = result._backward_hooks = OrderedDict()
        result.grad_fn._register_hook_dict(result)  # type: ignore[union-attr]
        return cls(weakref.ref(result), hooks, leads_to)

    def check(self, gradients: Sequence[torch.Tensor | None]) -> None:
        result = self.result()
        is_observed = (result is not None and result.retains_grad) or not all(map(_is_framework, self.hooks.values()))
        if is_observed and any(gradients[position] is not None for position in self.leads_to):
            raise UnsupportedError(
                "retain_grad() or a hook was set on a tensor that an exported graph both returns and uses, so it "
                "would miss the gradient of the inner use. Leave the module that makes or uses this tensor in "
                "torch: name it in Options(exclude=...) or ORT_STRATEGY_EXCLUDE."
            )


def _is_framework(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_FRAMEWORKS)
