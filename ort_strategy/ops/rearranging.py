"""Repeats, reversals, windows, diagonals and triangles."""

import operator
from collections.abc import Sequence

import torch

from ort_strategy.ir import Size, numel
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.creation import iota
from ort_strategy.ops.indexing import take
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.scattering import sum_slices
from ort_strategy.ops.tensor import Tensor
from ort_strategy.ops.views import slice_scatter

aten = torch.ops.aten

_BEFORE_THE_START = torch.iinfo(torch.int64).min


@built_in(aten.repeat.default)
def repeat(g: Builder, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape, strict=True))
    return x.reshape([size for _, own in pairs for size in (1, own)]).expand([size for pair in pairs for size in pair])


@built_in(aten.flip.default)
def flip(g: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    backwards = [-1] * len(dims)
    if not dims or x.rank == 0:
        return x
    return g.op("Slice", x, backwards, [_BEFORE_THE_START] * len(dims), list(dims), backwards, shape=x.shape)


@built_in(aten.roll.default)
def roll(g: Builder, x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    if not dims or x.rank == 0:
        x, dims = x.reshape([x.count()]), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = g.concat([x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


def _columns_and_diagonal(g: Builder, x: Tensor, diagonal: Size) -> tuple[Tensor, Tensor]:
    """The number of each column, and the one in which the diagonal crosses each row."""
    return iota(g, x.shape[-1]), (iota(g, x.shape[-2]) + diagonal).unsqueeze(-1)


@built_in(aten.triu.default)
def triu(g: Builder, x: Tensor, diagonal: Size) -> Tensor:
    return g.where(operator.ge(*_columns_and_diagonal(g, x, diagonal)), x, 0)


@built_in(aten.tril.default)
def tril(g: Builder, x: Tensor, diagonal: Size) -> Tensor:
    return g.where(operator.le(*_columns_and_diagonal(g, x, diagonal)), x, 0)


def _flat_matrices(x: Tensor, offset: int, first: int, second: int) -> tuple[Tensor, list[int], Size, Size]:
    """`x` with two dimensions last and flattened, the order that took, and the start and step of their diagonal."""
    pair = [x.dim(first), x.dim(second)]
    order = [*(dim for dim in range(x.rank) if dim not in pair), *pair]
    *batch, rows, columns = x.permute(order).shape
    start = offset if offset >= 0 else -offset * columns
    return x.permute(order).reshape([*batch, rows * columns]), order, start, columns + 1


@built_in(aten.diagonal.default)
def diagonal(g: Builder, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    flat, _, start, step = _flat_matrices(x, offset, first, second)
    return flat.narrow(-1, start, g.result.shape[-1], step)


@built_in(aten.diagonal_scatter.default)
def diagonal_scatter(g: Builder, x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    flat, order, start, step = _flat_matrices(x, offset, first, second)
    return slice_scatter(g, flat, part, -1, start, None, step).reshape(x.permute(order).shape).unpermute(order)


def _windows(g: Builder, count: Size, size: Size, step: Size) -> Tensor:
    return iota(g, count).unsqueeze(-1) * step + iota(g, size)


@built_in(aten.unfold.default)
def unfold(g: Builder, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if x.rank == 0:
        return x
    dim = x.dim(dim)
    windows = take(g, x, dim, _windows(g, g.result.shape[dim], size, step))
    return windows.permute([*range(dim + 1), *range(dim + 2, windows.rank), dim + 1])


@built_in(aten.unfold_backward.default)
def unfold_backward(g: Builder, grad: Tensor, shape: Sequence[Size], dim: int, size: Size, step: Size) -> Tensor:
    if not shape:
        return grad.sum()
    dim %= len(shape)
    positions = _windows(g, grad.shape[dim], size, step)
    terms = grad.permute([*range(dim + 1), -1, *range(dim + 1, len(shape))])
    terms = terms.reshape([*shape[:dim], numel(positions.shape), *shape[dim + 1 :]])
    return sum_slices(g, terms, dim, positions, shape[dim])
