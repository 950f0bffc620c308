"""Reading and writing at positions that a tensor gives."""

from collections.abc import Sequence

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Size
from ort_strategy.symbolics.builder import Builder, broadcast_shapes
from ort_strategy.symbolics.registry import built_in
from ort_strategy.symbolics.tensor import Tensor

aten = torch.ops.aten


def from_zero(g: Builder, index: Tensor, length: Size) -> Tensor:
    """Negative indices moved out of range. ONNX would count them from the end where torch raises."""
    index = index.to(torch.int64)
    return g.where(index < 0, length, index)


@built_in(aten.embedding)
def embedding(g: Builder, weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    return g.op("Gather", weight, from_zero(g, indices, weight.shape[0]), shape=g.result.shape)


@built_in(aten.embedding_dense_backward)
def embedding_backward(
    g: Builder, grad: Tensor, indices: Tensor, rows: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Tensor:
    indices = indices.to(torch.int64).reshape([indices.count(), 1])
    total = _sum_by_row(g, grad.reshape([indices.count(), grad.shape[-1]]), indices, rows, padding_idx)
    if not scale_grad_by_freq:
        return total
    return total / _sum_by_row(g, g.full(indices.shape, 1, grad.dtype), indices, rows, padding_idx).maximum(1)


def _sum_by_row(g: Builder, terms: Tensor, indices: Tensor, rows: Size, skipped: Size) -> Tensor:
    """Row `i` of the result is the sum of the rows of `terms` whose index is `i`."""
    shape = (rows, terms.shape[-1])
    if g.target.kernels and terms.dtype == torch.float32 and isinstance(skipped, int):
        results = [(terms.dtype, shape)]
        return g.native("EmbeddingGrad", terms, indices, g.sizes([rows]), results=results, padding_idx=skipped)[0]
    terms = g.where(indices.eq(skipped), 0, terms)
    return _add_at(g, g.full(shape, 0, terms.dtype), 0, indices.expand(terms.shape), terms)


def _add_at(g: Builder, x: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    # ScatterND loses updates when threads meet on a row. ScatterElements does not.
    return g.op("ScatterElements", x, index, terms, axis=dim, reduction="add", shape=x.shape)


@built_in(aten.index_select.default)
def index_select(g: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = x if x.rank else x.unsqueeze(0)
    return g.op("Gather", x, from_zero(g, index, x.shape[dim]).reshape([index.count()]), axis=dim)


@built_in(aten.gather.default)
def gather(g: Builder, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    x, index = (tensor if tensor.rank else tensor.unsqueeze(0) for tensor in (x, index))
    return g.op("GatherElements", x, from_zero(g, index, x.shape[dim]), axis=dim, shape=index.shape)


@built_in(aten.index.Tensor)
def index(g: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise UnsupportedError("the size of its result depends on a mask")
    shape = broadcast_shapes(*(index.shape for index in given.values()))
    others = [dim for dim in range(x.rank) if dim not in given]
    points = g.concat([index.to(torch.int64).expand(shape).unsqueeze(-1) for index in given.values()], -1)
    found = g.op("GatherND", x.permute([*given, *others]), points, shape=[*shape, *(x.shape[dim] for dim in others)])
    # The indexed dimensions stay in place if they were next to each other, and otherwise come first.
    before = min(given) if max(given) - min(given) == len(given) - 1 else 0
    indexed = range(len(shape))
    return found.permute([*range(len(shape), len(shape) + before), *indexed, *range(len(shape) + before, found.rank)])
