"""To learn the types of an operator's results, torch runs its decomposition on fake tensors. Some are plain at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_strategy.torch_compat.names import Patch, around, optional
from ort_strategy.torch_compat.private import FakeTensor, is_contiguous_or_false, suggest_memory_format
from ort_strategy.torch_compat.shapes import expression_of

aten = torch.ops.aten


@optional
def contiguous_views_at_once() -> Patch:
    """A fake tensor is reshaped one dimension at a time, and SymPy has to prove that each of them divides."""
    from torch import _refs
    from torch._prims_common import make_contiguous_strides_for
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    def is_plain(x: Any, shape: Any) -> bool:
        """Where the two counts are written differently, torch's way finds out what the symbols must be."""
        has_same_count = math.prod(map(expression_of, shape)) == math.prod(map(expression_of, x.shape))
        return has_same_count and is_contiguous_or_false(x) and expression_of(x.stride(-1)) == 1

    def reshape(original: Callable[..., Any], x: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is FakeTensor and get_proxy_mode() is None and is_plain(x, shape):
            return x.as_strided(shape, make_contiguous_strides_for(shape))
        return original(x, shape, *args, **kwargs)

    return around(_refs, "_reshape_view_helper_core_alg", reshape)


@optional
def results_without_decomposing() -> Patch:
    """Where a rule gives None, torch finds the types, or the fault in the arguments."""
    from torch._subclasses import FakeTensorMode

    def dispatch(original: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if rule := _RULES.get(op):
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            are_fake = all(type(x) is FakeTensor and x.fake_mode is mode and x.constant is None for x in tensors)
            if are_fake and tensors[0]._has_symbolic_sizes_strides and len({x.device for x in tensors}) == 1:
                with mode:
                    if (results := rule(*args, **kwargs)) is not None:
                        return results
        return original(mode, op, types, args, kwargs)

    return around(FakeTensorMode, "_dispatch_impl", dispatch)


def _activation(*args: Any, **_: Any) -> Tensor | None:
    tensors = [x for x in args if isinstance(x, Tensor)]
    return tensors[0].new_empty(tensors[0].shape) if _are_alike(*tensors) else None


def _batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
    *parameters, training, _, _ = args
    is_known = training and _are_alike(x) and _are_per_channel(parameters, x)
    return (x.new_empty(x.shape), *_per_channel(x, 2)) if is_known else None


def _functional_batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
    results = _batch_norm(x, *args)
    return results and (*results, *_per_channel(x, 2))


def _batch_norm_backward(grad: Tensor, x: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
    *parameters, _, _, wanted = args
    is_known = all(wanted) and _are_alike(grad, x) and _are_per_channel(parameters, x)
    return (x.new_empty(x.shape), *_per_channel(x, 2)) if is_known else None


def _group_norm(x: Tensor, weight: Any, bias: Any, batch: Any, channels: Any, *rest: Any) -> tuple[Tensor, ...]:
    _, groups, _ = rest
    parameters = [each for each in (weight, bias) if each is not None]
    torch._check(channels % groups == 0, lambda: f"{groups} groups do not divide {channels} channels")
    for each in parameters:
        torch._check(each.numel() == channels, lambda: f"a group norm has other than {channels} weights")
    dtype = (parameters[0] if parameters else x).dtype
    return _image_like(x), x.new_empty(batch, groups, dtype=dtype), x.new_empty(batch, groups, dtype=dtype)


def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *_, channels, _, _, wanted = rest
    gradients = _image_like(x), mean.new_empty(channels), mean.new_empty(channels)
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def _are_alike(*tensors: Tensor) -> bool:
    """Whether they are contiguous real floats of one dtype and shape."""
    if not all(x.layout is torch.strided and not x.is_nested and x.is_floating_point() for x in tensors):
        return False
    kinds = {(x.dtype, *map(expression_of, x.shape)) for x in tensors}
    return len(kinds) == 1 and all(map(is_contiguous_or_false, tensors))


def _are_per_channel(parameters: Sequence[Tensor | None], x: Tensor) -> bool:
    """Halves have statistics whose dtype depends on the device."""
    expected = x.dtype, *map(expression_of, x.shape[1:2])
    found = {(each.dtype, *map(expression_of, each.shape)) for each in parameters if each is not None}
    return x.ndim > 1 and x.dtype.itemsize >= 4 and found == {expected}


def _image_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


def _per_channel(x: Tensor, count: int) -> list[Tensor]:
    return [x.new_empty(x.shape[1]) for _ in range(count)]


_ACTIVATIONS = ("relu", "threshold_backward", "silu", "silu_backward", "hardswish", "hardswish_backward")
_RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name).default: _activation for name in _ACTIVATIONS},
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._native_batch_norm_legit_functional.default: _functional_batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
}
