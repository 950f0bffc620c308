"""What convolution, pooling and batch norm share: their kernels take and give tensors with the channels last."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import (
    HALF_DTYPES,
    Graph,
    Node,
    Shape,
    Size,
    TensorType,
    Value,
    computing_dtype,
    layout_of,
    values_in,
)
from ort_strategy.ir.layout import channels_first, channels_last
from ort_strategy.ops.batch_norm import channel_moments
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.families import POOLING
from ort_strategy.ops.kept import NO_IMAGE_KERNEL
from ort_strategy.ops.registry import KeptInTorch
from ort_strategy.ops.tensor import Tensor
from ort_strategy.passes.partition import Backward
from ort_strategy.passes.stored_images import save_channels_last


def has_image_kernels(dtype: torch.dtype) -> bool:
    return computing_dtype(dtype) == torch.float32


def require_image_kernels(x: Tensor) -> None:
    if not has_image_kernels(x.dtype):
        raise KeptInTorch(NO_IMAGE_KERNEL)


def save_images(forward: Graph, backward: Backward) -> None:
    save_channels_last(forward, backward, _images_of)


def save_float32_images(forward: Graph, backward: Backward) -> None:
    """Where torch does the convolutions in bfloat16."""
    save_channels_last(
        forward, backward, lambda node: [x for x in _images_of(node) if node.output.type.dtype != torch.bfloat16]
    )


def _images_of(node: Node) -> list[Value]:
    makes_images = node.op is torch.ops.aten.convolution.default or node.op in POOLING
    return values_in(node.outputs) if makes_images and has_image_kernels(node.output.type.dtype) else []


def per_axis(values: Sequence[Size], axes: int) -> list[int]:
    """A setting that torch lets one number stand for, as an attribute."""
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError("its stride, padding or dilation changes from call to call")
    return [int(value) for value in values] * (axes // len(values))


def stored_shape(shape: Shape) -> Shape:
    return tuple(shape[dim] for dim in channels_last(len(shape)))


def image_kernel(
    g: Builder, name: str, *inputs: Tensor | None, like: Sequence[TensorType], **attributes: Any
) -> tuple[Tensor, ...]:
    """Run a kernel whose first input is the shape of its results, which are images of the types `like`."""
    shape = stored_shape(like[0].shape)
    results = g.native(name, g.sizes(shape), *inputs, results=[(x.dtype, shape) for x in like], **attributes)
    return tuple(y.permute(channels_first(y.rank)) for y in results)


@native(channel_moments)
def moments(g: Builder, x: Tensor, eps: float) -> Any:
    """It rounds as torch does in float32. That is lost on halves, and the row kernel is quicker."""
    if x.dtype != torch.float32 or not layout_of(x).has_channels_last or any(map(x.stands_for, HALF_DTYPES)):
        return NotImplemented
    results = [(x.dtype, [x.shape[1]])] * 3
    return g.native("ChannelMoments", x.channels_last(), g.scalar(eps, torch.float64), results=results)
