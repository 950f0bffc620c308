"""What convolution and pooling share: their kernels take and give tensors with the channels last."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Shape, Size, TensorType
from ort_strategy.ir.layout import channels_first, channels_last
from ort_strategy.runtime.target import Target
from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import KeptInTorch
from ort_strategy.symbolics.tensor import Tensor


def has_image_kernels(target: Target, dtype: torch.dtype) -> bool:
    """On the CPUs that take the portable library, torch has convolutions tuned for each."""
    is_tuned = target.kernels is not None and target.kernels.isa != "portable"
    return is_tuned and target.computing_dtype(dtype) == torch.float32


def require_image_kernels(g: Builder, x: Tensor) -> None:
    if not has_image_kernels(g.target, x.dtype):
        raise KeptInTorch("no native kernel suits this CPU and dtype, and stock ONNX operators are slower than torch's")


def per_axis(values: Sequence[Size], axes: int) -> list[int]:
    """A setting that torch lets one number stand for, as an attribute."""
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError("its stride, padding or dilation changes from call to call")
    return [int(value) for value in values] * (axes // len(values))


def stored(x: Tensor) -> Tensor:
    """An image of shape [batch, channels, ...], as a kernel takes it."""
    return x.permute(channels_last(x.rank))


def stored_shape(shape: Shape) -> Shape:
    return tuple(shape[dim] for dim in channels_last(len(shape)))


def image_kernel(
    g: Builder, name: str, *inputs: Tensor | None, like: Sequence[TensorType], **attributes: Any
) -> tuple[Tensor, ...]:
    """Run a kernel whose first input is the shape of its results, which are images of the types `like`."""
    shape = stored_shape(like[0].shape)
    results = g.native(name, g.sizes(shape), *inputs, results=[(x.dtype, shape) for x in like], **attributes)
    return tuple(y.permute(channels_first(y.rank)) for y in results)
