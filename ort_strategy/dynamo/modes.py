"""The states of torch, and the kinds of call, that keep a call in torch."""

from collections.abc import Mapping
from typing import Any

import torch

from ort_strategy.torch_compat.private import (
    are_functorch_transforms_active,
    count_dispatch_modes,
    is_fx_symbolic_tracing,
    is_in_forward_ad,
    is_jit_tracing,
)

_CACHE_NAMES = ("past_key_values", "past_key_value", "layer_past", "cache_params", "kv_cache")


def reason_for_torch(kwargs: Mapping[str, Any]) -> str | None:
    """Why a call that starts now belongs in torch, if it does."""
    if is_transformed():
        return "a torch.func transform or forward-mode differentiation is active"
    if count_dispatch_modes() or is_jit_tracing() or is_fx_symbolic_tracing():
        return "a tracer or a dispatch mode is watching torch's operators"
    if kwargs and not torch.is_grad_enabled() and any(_is_cache(*item) for item in kwargs.items()):
        return "the call carries a key-value cache, which changes with every token"
    return None


def _is_cache(name: str, value: object) -> bool:
    """transformers has renamed the argument more than once, so its `Cache` class counts under any name."""
    if name in _CACHE_NAMES:
        return value is not None
    return any(base.__name__ == "Cache" for base in type(value).__mro__)


def is_transformed() -> bool:
    """Whether derivatives or batching rules are asked for that a compiled graph does not have."""
    return are_functorch_transforms_active() or is_in_forward_ad()
