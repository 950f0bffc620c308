"""Layer, group and weight normalisation, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.ir import Size
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Dims, Tensor

aten = torch.ops.aten


def _standardise(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the inverse of its deviation."""
    # The first mean is rounded. Uncorrected, that error is all there is to a constant row, and would be scaled to 1.
    rough = x.mean(dims)
    centred = x - rough
    error = centred.mean(dims)
    scale = 1 / (((centred * centred).mean(dims) - error * error).maximum(0) + eps).sqrt()
    return (centred - error) * scale, rough + error, scale


def _standardise_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, within: Dims, across: Dims
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias. Moments were taken `within`, and weights are shared `across`."""
    standard = (x - mean) * scale
    weighted = grad if weight is None else grad * weight
    grad_x = (weighted - weighted.mean(within) - standard * (weighted * standard).mean(within)) * scale
    return grad_x, (grad * standard).sum(across), grad.sum(across)


@built_in(aten.native_layer_norm)
def layer_norm(
    g: Builder, x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    y, mean, scale = _standardise(x, range(-len(shape), 0), eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@built_in(aten.native_layer_norm_backward)
def layer_norm_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    return _standardise_backward(grad, x, mean, scale, weight, range(-len(shape), 0), range(x.rank - len(shape)))


def _grouped(x: Tensor, batch: Size, channels: Size, extent: Size, groups: int) -> Tensor:
    return x.reshape([batch, groups, channels // groups, extent])


@built_in(aten.native_group_norm.default)
def group_norm(
    g: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> tuple[Tensor, ...]:
    batch, channels, extent, groups, eps = sizes_and_eps
    y, mean, scale = _standardise(_grouped(x, batch, channels, extent, groups), (2, 3), eps)
    y = y if weight is None else y * _grouped(weight, 1, channels, 1, groups)
    return y if bias is None else y + _grouped(bias, 1, channels, 1, groups), mean, scale


@built_in(aten.native_group_norm_backward.default)
def group_norm_backward(
    g: Builder, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *sizes_and_mask: Any
) -> tuple[Tensor, ...]:
    batch, channels, extent, groups, _ = sizes_and_mask
    grad, x = (_grouped(tensor, batch, channels, extent, groups) for tensor in (grad, x))
    mean, scale = (tensor.reshape([batch, groups, 1, 1]) for tensor in (mean, scale))
    weight = None if weight is None else _grouped(weight, 1, channels, 1, groups)
    return _standardise_backward(grad, x, mean, scale, weight, within=(2, 3), across=(0, 3))


@built_in(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    g: Builder, grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    along = (grad * direction).sum([other for other in range(direction.rank) if other != direction.dim(dim)])
    length, norm = length.reshape(along.shape), norm.reshape(along.shape)
    return length / norm * (grad - direction * (along / (norm * norm))), along / norm
