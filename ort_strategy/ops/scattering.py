"""Writing at positions that a tensor gives."""

from collections.abc import Sequence

import torch

from ort_strategy.ir import Size, layout_of, numel
from ort_strategy.ir.layout import channels_last
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.checks import from_zero
from ort_strategy.ops.indexing import MASK_DTYPES, Selection, from_either_end, take, whole_slices
from ort_strategy.ops.registry import KeptInTorch, built_in, specialisable
from ort_strategy.ops.rounding import floor_divide
from ort_strategy.ops.tensor import Operand, Scalar, Tensor

aten = torch.ops.aten

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _put(g: Builder, x: Tensor, dim: int, positions: Tensor, values: Tensor, reduction: str = "none") -> Tensor:
    if x.dtype == torch.bool and reduction != "none":
        # A model that reduces booleans loads, and then fails when it runs.
        return _put(g, x.to(torch.float32), dim, positions, values.to(torch.float32), reduction).to(torch.bool)
    # ScatterND loses updates when threads meet on a row. ScatterElements does not.
    return g.op("ScatterElements", x, positions, values, axis=dim, reduction=reduction, shape=x.shape)


def put_slices(g: Builder, x: Tensor, dim: int, positions: Tensor, slices: Tensor, reduction: str = "none") -> Tensor:
    """The reverse of `take`, for one list of positions. `slices` may broadcast."""
    dim, count = x.dim(dim), positions.count()
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    positions = positions.reshape([count, *[1] * (x.rank - dim - 1)])
    return _put(g, x, dim, positions.expand(shape), slices.expand(shape), reduction)


@specialisable
def sum_slices(g: Builder, terms: Tensor, dim: int, positions: Tensor, length: Size) -> Tensor:
    """The gradient of `take`: slice `i` of the result is the sum of the slices of `terms` whose position is `i`."""
    dim = terms.dim(dim)
    stored_order = channels_last(terms.rank) if layout_of(terms).has_channels_last else range(terms.rank)
    order = [dim, *(other for other in stored_order if other != dim)]
    return sum_rows(g, terms.permute(order), positions, length).unpermute(order)


@specialisable
def sum_rows(g: Builder, terms: Tensor, positions: Tensor, length: Size) -> Tensor:
    """`sum_slices` along the first dimension."""
    return put_slices(g, g.full((length, *terms.shape[1:]), 0, terms.dtype), 0, positions, terms, "add")


def _add_slices(g: Builder, x: Tensor, dim: int, positions: Tensor, terms: Tensor) -> Tensor:
    total = sum_slices(g, terms, dim, positions, x.shape[dim])
    return total if x.is_full_of(0) else x | total if x.dtype == torch.bool else x + total


@built_in(aten.embedding_dense_backward.default)
def embedding_backward(
    g: Builder, grad: Tensor, indices: Tensor, rows: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Tensor:
    positions = indices.to(torch.int64).reshape([indices.count(), 1])
    terms = grad.reshape([indices.count(), grad.shape[-1]])
    if scale_grad_by_freq:
        uses = sum_slices(g, g.full(positions.shape, 1, grad.dtype), 0, positions, rows)
        terms = terms / take(g, uses.reshape([rows]), 0, positions)
    return sum_slices(
        g, terms if padding_idx == -1 else g.where(positions.eq(padding_idx), 0, terms), 0, positions, rows
    )


@built_in(aten.index_add.default)
def index_add(g: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar) -> Tensor:
    x, source = x.at_least_1d(), source.at_least_1d()
    return _add_slices(g, x, dim, from_zero(g, index, x.shape[dim]), source if alpha == 1 else source * alpha)


@built_in(aten.put.default)
def put(g: Builder, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    x, source = x.reshape([x.count()]), source.reshape([source.count()])
    return (_add_slices if accumulate else put_slices)(g, x, 0, from_either_end(g, index, x.count()), source)


@built_in(aten.index_copy.default)
def index_copy(g: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    x = x.at_least_1d()
    return put_slices(g, x, dim, from_zero(g, index, x.shape[dim]), source)


@built_in(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(g: Builder, x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return put_slices(g, x.at_least_1d(), dim, index, g.tensor(value, x.dtype))


@built_in(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(g: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    (first, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    values = values.to(x.dtype)
    if mask.dtype in MASK_DTYPES and not others and values.count() == 1 and not accumulate:
        mask = mask.to(torch.bool).reshape([*mask.shape, *[1] * (x.rank - first - mask.rank)])
        return g.where(mask, values.reshape([]), x)
    selection = Selection.of(g, x, indices)
    shape = [selection.picked_shape[dim] for dim in selection.picked_order]
    rows = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    rows = rows.unpermute(selection.picked_order).reshape([selection.rows.count(), selection.table.shape[1]])
    table = (_add_slices if accumulate else put_slices)(g, selection.table, 0, selection.rows, rows)
    return table.reshape([x.shape[dim] for dim in selection.table_order]).unpermute(selection.table_order)


@built_in(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(g: Builder, x: Tensor, dim: int, index: Tensor, source: Operand, *, reduce: str | None = None) -> Tensor:
    if index.count() == 0:
        return x
    x, index, values = x.at_least_1d(), index.at_least_1d(), g.tensor(source, x.dtype)
    # The source may be larger than the index.
    for each in range(values.rank):
        values = values.narrow(each, 0, index.shape[each])
    if (positions := whole_slices(x, dim, index)) is not None:
        positions, length = from_zero(g, positions, x.shape[dim]), x.shape[dim]
        if _REDUCTIONS[reduce] == "add":
            return _add_slices(g, x, dim, positions, values.expand(index.shape))
        if reduce is None and values.rank == 0:
            hits = sum_slices(g, g.full(positions.shape, 1, torch.float32), 0, positions, length)
            return g.where(hits.reshape([length, *[1] * (x.rank - x.dim(dim) - 1)]) > 0, values, x)
    return _put(g, x, dim, from_zero(g, index, x.shape[dim]), values.expand(index.shape), _REDUCTIONS[reduce])


@built_in(aten.scatter_add.default)
def scatter_add(g: Builder, x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    return scatter(g, x, dim, index, source, reduce="add")


@built_in(aten.scatter_reduce.two)
def scatter_reduce(
    g: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    if _REDUCTIONS[reduce] != "add" and whole_slices(x.at_least_1d(), dim, index.at_least_1d()) is not None:
        raise KeptInTorch("torch's kernel combines whole rows at once, and ONNX Runtime's one element at a time")
    is_extreme = reduce in ("amax", "amin")
    if not include_self and not (_REDUCTIONS[reduce] == "add" and x.is_full_of(0)):
        x = scatter(g, x, dim, index, source if is_extreme else int(reduce == "prod"))
    result = scatter(g, x, dim, index, source, reduce=reduce)
    if reduce == "mean":
        counts = scatter_add(g, g.full(x.shape, int(include_self), x.dtype), dim, index, 1).maximum(1)
        return result / counts if x.dtype.is_floating_point else floor_divide(g, result, counts)
    if is_extreme and x.dtype.is_floating_point:
        # ScatterElements skips NaN.
        return result + scatter_add(g, _only_nan(g, x), dim, index, _only_nan(g, source))
    return result


def _only_nan(g: Builder, x: Tensor) -> Tensor:
    return g.where(x.isnan(), x, 0)


def _rank_among_true(g: Builder, mask: Tensor) -> Tensor:
    """For each element of `mask`, flattened, the number of true ones before it."""
    flags = mask.reshape([mask.count()]).to(torch.int64)
    return g.op("CumSum", flags, g.scalar(0, torch.int64), exclusive=1, shape=flags.shape).reshape(mask.shape)


@built_in(aten.masked_scatter.default)
def masked_scatter(g: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(g.result.shape)
    # The spare first element is what false positions read, even if the source is empty.
    elements = g.concat([g.full([1], 0, x.dtype), source.reshape([source.count()])], 0)
    return g.where(mask, take(g, elements, 0, g.where(mask, _rank_among_true(g, mask) + 1, 0)), x)


@built_in(aten.masked_scatter_backward.default)
def masked_scatter_backward(g: Builder, grad: Tensor, mask: Tensor, shape: Sequence[Size]) -> Tensor:
    mask, count = mask.expand(grad.shape), numel(shape)
    positions = g.where(mask, _rank_among_true(g, mask), count)
    return put_slices(g, g.full([count + 1], 0, grad.dtype), 0, positions, grad.reshape([grad.count()])).narrow(
        0, 0, count
    )
