"""The package's own attention operator and its gradient. Both give tensors as [batch, length, heads, size]."""

from typing import Any

import torch

from ort_strategy.torch_compat.operators import register_fake

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, *, float scale, float dropout, bool causal"
)

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(f"attention_gradient(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")

ATTENTION = torch.ops.ort_strategy.attention.default
ATTENTION_GRADIENT = torch.ops.ort_strategy.attention_gradient.default


def _heads_inside(x: torch.Tensor, size: int) -> torch.Tensor:
    batch, heads, length, _ = x.shape
    return x.new_empty(batch, length, heads, size)


@register_fake(ATTENTION, _library)
def _traced_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return _heads_inside(query, value.shape[-1])


@register_fake(ATTENTION_GRADIENT, _library)
def _traced_gradient(grad: torch.Tensor, *arguments: torch.Tensor, **_: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_heads_inside(x, x.shape[-1]) for x in arguments[:3])
