"""Sums, moments, norms and scans."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Prim, Value
from ort_strategy.ops.arithmetic import pow_, promoting
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Dims, Scalar, Tensor

aten = torch.ops.aten


@promoting(aten.sum.default, aten.sum.dim_IntList)
def sum_(g: Builder, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.any(dims or None) if x.dtype == torch.bool else x.sum(dims or None)


@promoting(aten.mean.default, aten.mean.dim)
def mean(g: Builder, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.mean(dims or None)


@promoting(aten.prod.default, aten.prod.dim_int)
def prod(g: Builder, x: Tensor, dim: int | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    if not x.dtype.is_floating_point:
        raise UnsupportedError("ONNX Runtime rounds a product of integers")
    return g.op("ReduceProd", x, x.dims(dim)) if x.rank else x


@built_in(aten.any.default, aten.any.dim, aten.any.dims)
def any_(g: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return x.any(dims)


@built_in(aten.all.default, aten.all.dim, aten.all.dims)
def all_(g: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ~(~x.to(torch.bool)).any(dims)


@built_in(aten.var_mean.correction)
def var_mean(
    g: Builder, x: Tensor, dims: Sequence[int] | None, *, correction: Scalar | None = None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    variance, mean, unit = _in_units(x, dims or None, correction)
    return variance * unit * unit, mean * unit


@built_in(aten.var.correction)
def var(g: Builder, x: Tensor, dims: Sequence[int] | None, **options: Any) -> Tensor:
    return var_mean(g, x, dims, **options)[0]


@built_in(aten.std.correction)
def std(g: Builder, x: Tensor, dims: Sequence[int] | None, *, correction: Scalar | None = None, **_: Any) -> Tensor:
    variance, _mean, unit = _in_units(x, dims or None, correction)
    return variance.sqrt() * unit


def _in_units(x: Tensor, dims: Dims, correction: Scalar | None) -> tuple[Tensor, Tensor, Tensor]:
    """The variance and the mean of `x` in a unit that lets their squares fit, and that unit. torch sums in float64."""
    g, largest = x.g, x.abs().max(dims)
    unit = g.where(
        largest > 2.0**50, g.scalar(2.0**70, x.dtype), g.where(largest < 2.0**-40, g.scalar(2.0**-70, x.dtype), 1)
    )
    rough = (x / unit).mean(dims)
    # The first mean is rounded, which would give a constant row a variance.
    mean = rough + g.where((rough - rough).isnan(), 0, (x / unit - rough).mean(dims))
    centred, freedom = x / unit - mean, g.scalar(x.count(dims), x.dtype) - (1 if correction is None else correction)
    return (centred * centred).sum(dims) / freedom.maximum(0), mean, unit


@promoting(aten.linalg_vector_norm.default)
def vector_norm(g: Builder, x: Tensor, order: float, dims: Sequence[int] | None, keepdim: bool, **_: Any) -> Tensor:
    dims = dims or None
    if order == 0:
        return (~x.eq(0)).to(x.dtype).sum(dims)
    if abs(order) == math.inf:
        return x.abs().max(dims) if order > 0 else x.abs().min(dims)
    return pow_(g, pow_(g, x.abs(), order).sum(dims), 1 / order)


@promoting(aten.logsumexp.default)
def logsumexp(g: Builder, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    largest = x.max(dims or None)
    shift = g.where(largest.abs().eq(math.inf), 0, largest)
    return (x - shift).exp().sum(dims or None).log() + shift


@promoting(aten.cumsum.default)
def cumsum(g: Builder, x: Tensor, dim: int, **_: Any) -> Tensor:
    # torch keeps the running total in float64 too.
    wide = x.to(torch.float64 if x.dtype.is_floating_point else torch.int64)
    return g.op("CumSum", wide, g.scalar(dim, torch.int64), shape=x.shape) if x.rank else x


def is_count(terms: Value) -> bool:
    """Whether these were booleans, so that their sum is exact in float64."""
    return terms.node is not None and terms.op is Prim.CAST and terms.node.args[0].dtype == torch.bool
