"""The states of torch, and the kinds of call, that change whether or how a call is captured."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ort_strategy.torch_compat.private import (
    are_functorch_transforms_active,
    count_dispatch_modes,
    is_fx_symbolic_tracing,
    is_in_forward_ad,
    is_jit_tracing,
    pytree,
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


def can_leave_inference_mode(target: object) -> bool:
    """Whether `target` is a module without tensors made in inference mode, which only that mode may update."""
    if not isinstance(target, nn.Module):
        return False
    for module in target.modules():
        for table in (vars(module), module._buffers, module._parameters):
            if any(isinstance(value, torch.Tensor) and torch.is_inference(value) for value in table.values()):
                return False
    return True


@contextlib.contextmanager
def as_no_grad(arguments: Any) -> Iterator[Any]:
    """Swap inference mode for `no_grad`, so that both use one graph. Gives the arguments to call with."""
    with torch.inference_mode(False), torch.no_grad():
        yield _with_ordinary_tensors(arguments, {})


def _with_ordinary_tensors(value: Any, aliases: dict[int, torch.Tensor]) -> Any:
    """`value`, with an ordinary tensor on the same memory for each inference tensor. Other parts stay themselves."""
    leaves, structure = pytree.tree_flatten(value, is_leaf=lambda part: part is not value)
    if structure.is_leaf():
        if type(value) is not torch.Tensor or not value.is_inference() or value.layout is not torch.strided:
            return value
        alias = value.new_empty(0).set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return aliases.setdefault(id(value), alias)
    parts = [_with_ordinary_tensors(leaf, aliases) for leaf in leaves]
    unchanged = all(part is leaf for part, leaf in zip(parts, leaves, strict=True))
    return value if unchanged else pytree.tree_unflatten(parts, structure)
