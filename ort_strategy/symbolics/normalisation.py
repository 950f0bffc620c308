"""Layer normalisation and its gradient."""

from collections.abc import Sequence

import torch

from ort_strategy.ir import Size
from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import built_in
from ort_strategy.symbolics.tensor import Tensor

aten = torch.ops.aten


def _standardise(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the inverse of its deviation."""
    mean = x.mean(dims)
    centred = x - mean
    scale = 1 / ((centred * centred).mean(dims) + eps).sqrt()
    return centred * scale, mean, scale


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
    rows, features = range(x.rank - len(shape)), range(-len(shape), 0)
    standard = (x - mean) * scale
    weighted = grad if weight is None else grad * weight
    grad_x = (weighted - weighted.mean(features) - standard * (weighted * standard).mean(features)) * scale
    return grad_x, (grad * standard).sum(rows), grad.sum(rows)
