"""Convolutions and their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ort_strategy.backends.cpu.bfloat16 import Bfloat16, as_stored
from ort_strategy.backends.cpu.images import image_kernel, per_axis, require_image_kernels
from ort_strategy.backends.cpu.symbolics import tuned
from ort_strategy.ir import Size, TensorType
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import KeptInTorch
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten


def _sliding(filters: Tensor, **settings: Sequence[Size]) -> dict[str, list[int]]:
    """The attributes of the kernels, if they are to run."""
    require_image_kernels(filters)
    if Bfloat16.of(filters) is Bfloat16.TORCH:
        raise KeptInTorch("only torch's kernel uses this CPU's matrix units")
    if 0 in filters.shape:
        raise KeptInTorch("it has no channels")
    return {name: per_axis(values, filters.rank - 2) for name, values in settings.items()}


def _convolve(
    x: Tensor, filters: Tensor, bias: Tensor | None, groups: Size, like: TensorType, **settings: Any
) -> Tensor:
    """The bfloat16 kernel takes the channels of a group in pairs. One pair for each output would pass for depthwise."""
    name, operands, pairs = "Convolution", [x.channels_last(), filters], x.shape[1] // 2
    is_paired = x.shape[1] % (2 * groups) == 0 and not pairs == groups == like.shape[1]
    if Bfloat16.of(filters) is Bfloat16.NATIVE and is_paired:
        name, operands, like = "HalfConvolution", list(map(as_stored, operands)), replace(like, dtype=torch.bfloat16)
    return image_kernel(x.g, name, *operands, bias, like=[like], **settings)[0]


def _correlate(x: Tensor, grad: Tensor, filters: Tensor, groups: Size, **settings: Any) -> Tensor:
    """The filters' gradient. The bfloat16 kernel takes the images in pairs."""
    name, images = "ConvolutionFilterGrad", [x.channels_last(), grad.channels_last()]
    is_depthwise = x.shape[1] == groups == grad.shape[1]
    if Bfloat16.of(filters) is Bfloat16.NATIVE and not is_depthwise and x.shape[0] != 1:
        name, images = "HalfConvolutionFilterGrad", list(map(as_stored, images))
    return x.g.native(name, x.g.sizes(filters.shape), *images, results=[(filters.dtype, filters.shape)], **settings)[0]


@tuned(aten.convolution.default)
def convolution(
    g: Builder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Tensor:
    sliding = _sliding(filters, stride=stride, padding=padding, dilation=dilation)
    return _convolve(x, filters, bias, groups, g.result, transposed=transposed, **sliding)


@tuned(aten.convolution_backward.default)
def convolution_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    filters: Tensor,
    bias_shape: Sequence[Size] | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Gradients that nothing uses are pruned with the rest of the graph."""
    sliding = _sliding(filters, stride=stride, padding=padding, dilation=dilation)
    source, target = (grad, x) if transposed else (x, grad)
    # The filters' gradient comes first, so that `x` can be freed before its own gradient is made.
    grad_filters = _correlate(source, target, filters, groups, **sliding)
    grad_bias = grad.sum([0, *range(2, grad.rank)])
    grad_x = _convolve(grad, filters, None, groups, x.type, transposed=not transposed, gradient=True, **sliding)
    return grad_x, grad_filters, grad_bias
