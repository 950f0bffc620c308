"""Convolutions and their gradients."""

from collections.abc import Sequence

import torch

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
    if 0 in filters.shape:
        raise KeptInTorch("it has no channels")
    return {name: per_axis(values, filters.rank - 2) for name, values in settings.items()}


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
    return image_kernel(
        g, "Convolution", x.channels_last(), filters, bias, like=g.results, transposed=transposed, **sliding
    )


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
    images = map(Tensor.channels_last, (grad, x) if transposed else (x, grad))
    # The filters' gradient comes first, so that `x` can be freed before its own gradient is made.
    (grad_filters,) = g.native(
        "ConvolutionFilterGrad", g.sizes(filters.shape), *images, results=[(filters.dtype, filters.shape)], **sliding
    )
    grad_bias = grad.sum([0, *range(2, grad.rank)])
    (grad_x,) = image_kernel(
        g,
        "Convolution",
        grad.channels_last(),
        filters,
        like=[x.type],
        transposed=not transposed,
        gradient=True,
        **sliding,
    )
    return grad_x, grad_filters, grad_bias
