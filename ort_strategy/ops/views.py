"""Views, copies, and joining or splitting tensors."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ort_strategy.ir import Size
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.creation import iota
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.scattering import put_slices
from ort_strategy.ops.tensor import Scalar, Tensor

aten = torch.ops.aten


@built_in(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.lift_fresh, aten.view.default, aten._unsafe_view)
@built_in(aten.squeeze, aten.unsqueeze, aten._reshape_alias, torch.ops.prims.convert_element_type.default)
def same_elements(g: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """Every result is given its traced shape and dtype, and memory of its own where torch needs that."""
    return x


@built_in(aten.lift_fresh_copy)
def lift_fresh_copy(g: Builder, x: Tensor | torch.Tensor) -> Tensor:
    return g.constant(x) if isinstance(x, torch.Tensor) else x


@built_in(aten.copy.default)
def copy(g: Builder, destination: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return source.reshape(source.shape[max(source.rank - destination.rank, 0) :]).expand(destination.shape)


@built_in(aten.expand)
def expand(g: Builder, x: Tensor, shape: Sequence[Size], *, implicit: bool) -> Tensor:
    return x.expand(g.result.shape)


@built_in(aten.permute)
def permute(g: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@built_in(aten.transpose.int, aten.t)
def transpose(g: Builder, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return x.transpose(first, second)


def from_front(index: Size, length: Size) -> Size:
    """An index that may count from the end, as one that does not."""
    if isinstance(index, int) or index.is_nonnegative or index.is_negative:
        return index + length if index < 0 else index
    return sympy.Piecewise((index + length, index < 0), (index, True))


def slice_start(start: Size | None, length: Size) -> Size:
    """Where a Python slice of `length` elements starts."""
    start = from_front(start or 0, length)
    if isinstance(start, int) and (start == 0 or isinstance(length, int)):
        return start and min(max(start, 0), length)
    return sympy.Min(sympy.Max(start, 0), length)


@built_in(aten.slice.Tensor)
def slice_(g: Builder, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    return x.narrow(dim, slice_start(start, x.shape[dim]), g.result.shape[dim], step)


@built_in(aten.select.int)
def select(g: Builder, x: Tensor, dim: int, index: Size) -> Tensor:
    return x.narrow(dim, from_front(index, x.shape[dim]), 1)


@built_in(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes)
def split(g: Builder, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    lengths = [result.shape[dim] for result in g.results]
    return [x.narrow(dim, sum(lengths[:part]), length) for part, length in enumerate(lengths)]


@built_in(aten.unbind.int)
def unbind(g: Builder, x: Tensor, dim: int) -> list[Tensor]:
    return [x.narrow(dim, index, 1) for index in range(len(g.results))]


@built_in(aten.cat.default)
def cat(g: Builder, tensors: Sequence[Tensor], dim: int) -> Tensor:
    # torch lets an empty 1-D tensor join tensors of any rank.
    return g.concat([x.to(g.result.dtype) for x in tensors if x.rank == len(g.result.shape)], dim)


@built_in(aten.stack.default)
def stack(g: Builder, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return cat(g, [x.unsqueeze(dim) for x in tensors], dim)


def pad(g: Builder, x: Tensor, dim: int, before: Size, after: Size, value: Scalar = 0) -> Tensor:
    dim = x.dim(dim)
    margins = [g.full((*x.shape[:dim], length, *x.shape[dim + 1 :]), value, x.dtype) for length in (before, after)]
    return g.concat([margins[0], x, margins[1]], dim)


@built_in(aten.slice_scatter)
def slice_scatter(
    g: Builder, x: Tensor, part: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    dim, part = x.dim(dim), part.to(x.dtype)
    start = slice_start(start, x.shape[dim])
    if part.shape[dim] == 0:
        return x
    if step == 1:
        stop = start + part.shape[dim]
        return g.concat([x.narrow(dim, 0, start), part, x.narrow(dim, stop, x.shape[dim] - stop)], dim)
    return put_slices(g, x, dim, iota(g, part.shape[dim]) * step + start, part)


@built_in(aten.select_scatter)
def select_scatter(g: Builder, x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    return slice_scatter(g, x, part.unsqueeze(dim), dim, index, None, 1)


@built_in(aten.slice_backward.default)
def slice_backward(g: Builder, grad: Tensor, shape: Sequence[Size], *position: Any) -> Tensor:
    return slice_scatter(g, g.full(shape, 0, grad.dtype), grad, *position)


@built_in(aten.select_backward.default)
def select_backward(g: Builder, grad: Tensor, shape: Sequence[Size], dim: int, index: Size) -> Tensor:
    return select_scatter(g, g.full(shape, 0, grad.dtype), grad, dim, index)
