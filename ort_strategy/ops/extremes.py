"""Extremes and their positions. As in torch, NaN wins every extreme."""

from collections.abc import Sequence

import torch

from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in, specialisable
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten


@built_in(aten.amax.default, aten.max.default)
def amax(g: Builder, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return x.max(dims or None)


@built_in(aten.amin.default, aten.min.default)
def amin(g: Builder, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return x.min(dims or None)


@specialisable
def first_position(g: Builder, x: Tensor, extreme: Tensor, dim: int) -> Tensor:
    is_extreme = x.eq(extreme) | x.isnan() if x.dtype.is_floating_point else x.eq(extreme)
    return g.op("ArgMax", is_extreme.to(torch.float32), axis=dim)


def _with_position(g: Builder, x: Tensor, extreme: Tensor, dim: int | None) -> tuple[Tensor, Tensor]:
    if dim is None or x.rank == 0:
        return extreme, first_position(g, x.reshape([x.count()]), extreme.reshape([1]), 0)
    return extreme, first_position(g, x, extreme, dim)


@built_in(aten.max.dim)
def max_along(g: Builder, x: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _with_position(g, x, x.max(dim), dim)


@built_in(aten.min.dim)
def min_along(g: Builder, x: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _with_position(g, x, x.min(dim), dim)


@built_in(aten.argmax.default)
def argmax(g: Builder, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return max_along(g, x, dim, keepdim)[1]


@built_in(aten.argmin.default)
def argmin(g: Builder, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return min_along(g, x, dim, keepdim)[1]
