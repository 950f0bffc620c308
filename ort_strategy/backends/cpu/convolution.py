"""Convolutions and their gradients."""

from collections.abc import Sequence

import torch

from ort_strategy.backends.cpu.bfloat16 import Bfloat16, as_stored
from ort_strategy.backends.cpu.images import image_kernel, per_axis, require_image_kernels
from ort_strategy.backends.cpu.symbolics import tuned
from ort_strategy.ir import Size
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


def _kernel(name: str, x: Tensor, y: Tensor, filters: Tensor, pairs: bool) -> tuple[str, Tensor, Tensor]:
    """Its name and operands. In bfloat16 it multiplies two terms of each sum at once, if they come in `pairs`."""
    if Bfloat16.of(filters) is Bfloat16.NATIVE and pairs:
        return f"Half{name}", as_stored(x), as_stored(y)
    return name, x, y


def _has_channel_pairs(x: Tensor, groups: Size, outputs: Size) -> bool:
    """A single pair for each output would look like a depthwise convolution."""
    channels = x.shape[1]
    return (
        isinstance(channels // groups, int) and channels % (2 * groups) == 0 and not channels // 2 == groups == outputs
    )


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
) -> tuple[Tensor, ...]:
    sliding = _sliding(filters, stride=stride, padding=padding, dilation=dilation)
    pairs = _has_channel_pairs(x, groups, g.result.shape[1])
    name, *operands = _kernel("Convolution", x.channels_last(), filters, filters, pairs)
    return image_kernel(g, name, *operands, bias, like=g.results, transposed=transposed, **sliding)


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
    is_depthwise = source.shape[1] == groups == target.shape[1]
    pairs = not is_depthwise and x.shape[0] != 1
    name, *images = _kernel("ConvolutionFilterGrad", source.channels_last(), target.channels_last(), filters, pairs)
    # The filters' gradient comes first, so that `x` can be freed before its own gradient is made.
    (grad_filters,) = g.native(
        name, g.sizes(filters.shape), *images, results=[(filters.dtype, filters.shape)], **sliding
    )
    grad_bias = grad.sum([0, *range(2, grad.rank)])
    pairs = _has_channel_pairs(grad, groups, x.shape[1])
    name, *operands = _kernel("Convolution", grad.channels_last(), filters, filters, pairs)
    (grad_x,) = image_kernel(g, name, *operands, like=[x.type], transposed=not transposed, gradient=True, **sliding)
    return grad_x, grad_filters, grad_bias
