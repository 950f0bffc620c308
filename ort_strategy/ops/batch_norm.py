"""Batch normalisation and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.ir import Prim
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in, specialisable
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(
    "normalise(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor scale) -> Tensor", tags=[torch.Tag.pointwise]
)
NORMALISE = torch.ops.ort_strategy.normalise.default
"""The last step of a batch norm, once the moments are known."""


def _normalise_in_torch(x: torch.Tensor, *vectors: Any) -> torch.Tensor:
    weight, bias, mean, scale = vectors
    gain = scale if weight is None else scale * weight
    offset = -mean * gain if bias is None else bias - mean * gain
    shape = [-1, *[1] * (x.dim() - 2)]
    return (x * gain.view(shape) + offset.view(shape)).to(x.dtype)


_library.impl(NORMALISE, _normalise_in_torch, "CompositeExplicitAutograd")


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.to(x.dtype).reshape([1, x.shape[1], *[1] * (x.rank - 2)])


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank)]


def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor) -> Tensor:
    """Rounds where torch does, so that an activation after it is zero exactly where eager's is."""
    gain = scale if weight is None else scale * _per_channel(weight, x)
    offset = x.g.pointwise(Prim.FMA, -mean, gain, 0 if bias is None else _per_channel(bias, x))
    return x.g.pointwise(Prim.FMA, x, gain, offset)


@built_in(NORMALISE)
def normalise(g: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor) -> Tensor:
    return _normalise(x, weight, bias, _per_channel(mean, x), _per_channel(scale, x))


@built_in(aten._native_batch_norm_legit_no_training.default)
def batch_norm_eval(
    g: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    mean, scale = _per_channel(running_mean, x), 1 / (_per_channel(running_var, x) + eps).sqrt()
    # On the CPU torch returns no statistics here.
    statistics = [g.full([0], 0, x.dtype)] * 2 if g.results[1].shape == (0,) else [mean, scale]
    return _normalise(x, weight, bias, mean, scale), *statistics


@built_in(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_buffers(
    g: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return _train(x, weight, bias, eps)[:3]


@built_in(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    g: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        return *batch_norm_eval(g, x, weight, bias, running_mean, running_var, momentum, eps), running_mean, running_var
    y, mean, scale, variance = _train(x, weight, bias, eps)
    count = x.count(_other_dims(x))
    updates = [(running_mean, mean), (running_var, variance * count / (count - 1))]
    return y, mean, scale, *(_per_channel(old, x) * (1 - momentum) + new * momentum for old, new in updates)


def _train(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """The result, and then the moments."""
    mean, scale, variance = (_per_channel(moment, x) for moment in channel_moments(x.g, x, eps))
    return _normalise(x, weight, bias, mean, scale), mean, scale, variance


@specialisable
def channel_moments(g: Builder, x: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The mean, the inverse of the deviation, and the biased variance."""
    mean = x.mean(_other_dims(x))
    variance = ((x - mean) * (x - mean)).mean(_other_dims(x))
    return mean, 1 / (variance + eps).sqrt(), variance


@built_in(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    if not training:
        mean, scale = running_mean, 1 / (running_var + eps).sqrt()
    centred, scale, dims = x - _per_channel(mean, x), _per_channel(scale, x), _other_dims(x)
    grad_bias, grad_weight = grad.sum(dims), (grad * centred).sum(dims) * scale
    if training:
        grad = grad - grad_bias / x.count(dims) - centred * (grad_weight * scale / x.count(dims))
    return grad * (scale if weight is None else scale * _per_channel(weight, x)), grad_weight, grad_bias
