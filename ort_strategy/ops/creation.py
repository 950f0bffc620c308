"""Tensors made from nothing but sizes and numbers."""

from typing import Any

import torch

from ort_strategy.ir import Size
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Operand, Scalar, Tensor

aten = torch.ops.aten


def iota(g: Builder, length: Size) -> Tensor:
    """The int64 numbers from 0 up to `length`."""
    return g.op("Range", *(g.scalar(bound, torch.int64) for bound in (0, length, 1)), shape=[length], dtype=torch.int64)


@built_in(aten.arange)
def arange(g: Builder, *bounds: Scalar, **_: Any) -> Tensor:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    positions = iota(g, g.result.shape[0])
    if g.result.dtype.is_floating_point:
        positions = positions.to(torch.float64)
    return positions if (start, step) == (0, 1) else positions * step + start


@built_in(aten.full.default, aten.full_like, aten.fill.Scalar, aten.fill.Tensor)
def full(g: Builder, like: Any, value: Operand, **_: Any) -> Tensor:
    return g.tensor(value, g.result.dtype).expand(g.result.shape)


@built_in(aten.scalar_tensor)
def scalar_tensor(g: Builder, value: Scalar, **_: Any) -> Tensor:
    return g.scalar(value, g.result.dtype)


@built_in(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, aten.empty_like, aten.new_empty)
@built_in(aten.new_empty_strided, aten._efficientzerotensor.default)
def zeros(g: Builder, *_: Any, **__: Any) -> Tensor:
    return g.full(g.result.shape, 0, g.result.dtype)
