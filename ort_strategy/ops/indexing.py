"""Reading at positions that a tensor gives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ort_strategy.ir import Shape, Size, layout_of, numel, same_size
from ort_strategy.ir.layout import channels_first
from ort_strategy.ops.builder import Builder, broadcast_shapes
from ort_strategy.ops.checks import from_zero
from ort_strategy.ops.registry import KeptInTorch, built_in
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten

MASK_DTYPES = (torch.bool, torch.uint8)


def from_either_end(g: Builder, index: Tensor, length: Size) -> Tensor:
    """Indices that may count from the end, as ones that do not."""
    index = index.to(torch.int64)
    return g.where(index < 0, index + length, index)


def take(g: Builder, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """The slices of `x` along `dim` at `positions`, whose dimensions take the place of `dim`."""
    dim = x.dim(dim)
    if dim > 1 and positions.rank == 1 and layout_of(x).has_channels_last:  # Whole pixels move.
        return _take(g, x.channels_last(), dim - 1, positions).permute(channels_first(x.rank))
    return _take(g, x, dim, positions)


def _take(g: Builder, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    return g.op("Gather", x, positions, axis=dim, shape=(*x.shape[:dim], *positions.shape, *x.shape[dim + 1 :]))


@built_in(aten.embedding.default)
def embedding(g: Builder, weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    return take(g, weight, 0, from_zero(g, indices, weight.shape[0]))


@built_in(aten.index_select.default)
def index_select(g: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = x.at_least_1d()
    return take(g, x, dim, from_zero(g, index, x.shape[dim]))


@built_in(aten.take.default)
def take_elements(g: Builder, x: Tensor, index: Tensor) -> Tensor:
    return take(g, x.reshape([x.count()]), 0, index)


def whole_slices(x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """The list of positions along `dim`, if `index` repeats it over all the other dimensions of `x`."""
    others = [other for other in range(x.rank) if other != x.dim(dim)]
    is_repeated = [index.shape[other] == 1 or layout_of(index).strides[other] == 0 for other in others]
    if (
        index.count(others) == 1
        or not all(is_repeated)
        or not all(same_size(index.shape[i], x.shape[i]) for i in others)
    ):
        return None
    for other in others:
        index = index.narrow(other, 0, 1)
    return index.reshape([index.shape[dim]])


@built_in(aten.gather.default)
def gather(g: Builder, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    x, index = x.at_least_1d(), index.at_least_1d()
    if (positions := whole_slices(x, dim, index)) is not None:
        return take(g, x, dim, from_zero(g, positions, x.shape[dim]))
    return g.op("GatherElements", x, from_zero(g, index, x.shape[dim]), axis=dim, shape=index.shape)


@dataclass(frozen=True)
class Selection:
    """What `x[indices]` picks, as rows of a table that has the indexed dimensions of `x` first, and flattened."""

    table: Tensor
    rows: Tensor
    """Out of range wherever one of the indices is."""
    table_order: tuple[int, ...]
    """The dimensions of `x` as the table has them."""
    picked_shape: Shape
    picked_order: tuple[int, ...]
    """The permutation from the rows, in `picked_shape`, to torch's result."""

    @classmethod
    def of(cls, g: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> "Selection":
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if any(index.dtype in MASK_DTYPES for index in given.values()):
            raise KeptInTorch("the number of elements it touches depends on a mask")
        others = [dim for dim in range(x.rank) if dim not in given]
        shape = broadcast_shapes(*(index.shape for index in given.values()))
        rest = [x.shape[dim] for dim in others]
        table = x.permute([*given, *others]).reshape([x.count(given), numel(rest)])
        rows = _flat_positions(g, list(given.values()), [x.shape[dim] for dim in given]).reshape([numel(shape)])
        # The indexed dimensions stay in place if they were next to each other, and otherwise come first.
        before = min(given) if max(given) - min(given) == len(given) - 1 else 0
        order = list(range(len(shape), len(shape) + len(rest)))
        order[before:before] = range(len(shape))
        return cls(table, rows, (*given, *others), (*shape, *rest), tuple(order))


def _flat_positions(g: Builder, indices: Sequence[Tensor], lengths: Sequence[Size]) -> Tensor:
    flat, is_valid = g.scalar(0, torch.int64), g.scalar(True, torch.bool)
    for index, length in zip(indices, lengths, strict=True):
        position = from_either_end(g, index, length)
        flat, is_valid = flat * length + position, is_valid & (position >= 0) & (position < length)
    return g.where(is_valid, flat, numel(lengths))


@built_in(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection.of(g, x, indices)
    return take(g, selection.table, 0, selection.rows).reshape(selection.picked_shape).permute(selection.picked_order)
