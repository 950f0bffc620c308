"""Layer and weight normalisation, and their gradients."""

from collections.abc import Callable, Sequence

import torch

from ort_strategy.ir import Size
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Dims, Tensor

aten = torch.ops.aten


def moments(
    x: Tensor, mean_of: Callable[[Tensor], Tensor], eps: float, spread: Callable[[Tensor], Tensor] = lambda mean: mean
) -> tuple[Tensor, Tensor]:
    """The mean of `x`, and the inverse of its deviation. `spread` makes a mean broadcast to `x`."""
    # The first mean is rounded. Uncorrected, that error is all there is to a constant row, and would be scaled to 1.
    rough = mean_of(x)
    centred = x - spread(rough)
    error = mean_of(centred)
    return rough + error, 1 / ((mean_of(centred * centred) - error * error).maximum(0) + eps).sqrt()


def standardise_backward(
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
    mean, scale = moments(x, lambda terms: terms.mean(range(-len(shape), 0)), eps)
    y = (x - mean) * scale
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
    return standardise_backward(grad, x, mean, scale, weight, range(-len(shape), 0), range(x.rank - len(shape)))


@built_in(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    g: Builder, grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    along = (grad * direction).sum([other for other in range(direction.rank) if other != direction.dim(dim)])
    length, norm = length.reshape(along.shape), norm.reshape(along.shape)
    return length / norm * (grad - direction * (along / (norm * norm))), along / norm
