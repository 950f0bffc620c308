"""Sums, extremes and scans."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import built_in
from ort_strategy.symbolics.tensor import Tensor

aten = torch.ops.aten


@built_in(aten.sum.default, aten.sum.dim_IntList)
def sum_(g: Builder, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.to(g.result.dtype).sum(dims or None)


@built_in(aten.mean.default, aten.mean.dim)
def mean(g: Builder, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.to(g.result.dtype).mean(dims or None)


@built_in(aten.amax, aten.max.default)
def amax(g: Builder, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return x.max(dims or None)


@built_in(aten.any.default, aten.any.dim, aten.any.dims)
def any_(g: Builder, x: Tensor, dims: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    return x.to(torch.bool).to(torch.int64).sum(dims) > 0


@built_in(aten.cumsum.default)
def cumsum(g: Builder, x: Tensor, dim: int, **_: Any) -> Tensor:
    x = x.to(g.result.dtype)
    # torch keeps the running total in float64 too.
    wide = x.to(torch.float64) if x.dtype.is_floating_point else x
    return g.op("CumSum", wide, g.scalar(dim, torch.int64), shape=x.shape) if x.rank else x
