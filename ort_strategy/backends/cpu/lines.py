"""Kernels that work along one axis, where the stock operators would take one thread or several passes."""

from collections.abc import Sequence

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ir import Node, OnnxOp, Prim, Shape, Size, Value, layout_of, numel, same_size
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.extremes import first_position
from ort_strategy.ops.reductions import is_count
from ort_strategy.ops.scattering import sum_slices

_GATHER, _GATHER_ELEMENTS, _SCATTER_ELEMENTS = map(OnnxOp, ("Gather", "GatherElements", "ScatterElements"))
_SUMS = {torch.int64: "IntegerSumAlong", torch.float64: "DoubleSumAlong"}


def use_line_kernels(g: Builder) -> None:
    def rule(node: Node) -> Value | None:
        if node.op is Prim.SUM:
            return _sum(g, node.args[0], node.kwargs["dims"], node.output.type.shape)
        is_lookup = node.op in (_GATHER, _GATHER_ELEMENTS, _SCATTER_ELEMENTS)
        return _lookup(g, node) if is_lookup and all(x.shaped for x in (*node.args, *node.outputs)) else None

    g.rewrite(rule)


def _lookup(g: Builder, node: Node) -> Tensor | None:
    x, index, *values = node.args
    axis, reduction = x.dim(node.kwargs.get("axis", 0)), node.kwargs.get("reduction", "none")
    if (x.dtype, index.dtype) != (torch.float32, torch.int64) or reduction not in ("none", "add"):
        return None
    index, may_be_negative = _without_check(index, x.shape[axis])
    if node.op == _GATHER:
        if axis == 0 or x.count(range(axis + 1, x.rank)) != 1:  # The stock operator copies whole slices well.
            return None
        index = _for_each_line(x, axis, index)
    elif all(same_size(x.shape[dim], index.shape[dim]) for dim in range(1, x.rank) if dim != axis):
        index = _lines(index, axis)
    else:
        return None
    inputs, shape = [_lines(x, axis), index, *(_lines(each, axis) for each in values)], node.output.type.shape
    if values:
        return _call(g, "ScatterAlong", inputs, shape, may_be_negative=may_be_negative, adds=reduction == "add")
    return _call(g, "GatherAlong", inputs, shape, may_be_negative=may_be_negative)


@native(sum_slices)
def sum_elements(g: Builder, terms: Tensor, dim: int, positions: Tensor, length: Size) -> Tensor:
    """Where the slices are single elements. The kernel for rows would sort the positions, and need a transpose."""
    dim = terms.dim(dim)
    if terms.dtype != torch.float32 or terms.count(range(dim + 1, terms.rank)) != 1:
        return NotImplemented
    if not layout_of(terms).is_contiguous and layout_of(terms).has_channels_last:
        return NotImplemented
    lines = _lines(terms, dim)
    zeros = g.full((lines.shape[0], length, 1), 0, terms.dtype)
    shape = (*terms.shape[:dim], length, *terms.shape[dim + 1 :])
    return _call(g, "ScatterAlong", [zeros, _for_each_line(terms, dim, positions), lines], shape, adds=True)


@native(first_position)
def find(g: Builder, x: Tensor, extreme: Tensor, dim: int) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    lines = _lines(x, x.dim(dim))
    return g.native("FindAlong", *g.strided(lines), extreme, results=[(torch.int64, lines.shape[::2])])[0]


def _call(g: Builder, kernel: str, views: Sequence[Tensor], shape: Shape, **flags: bool) -> Tensor:
    inputs, attributes = [part for x in views for part in g.strided(x)], {name: int(on) for name, on in flags.items()}
    return g.native(kernel, *inputs, g.sizes(shape), results=[(torch.float32, shape)], **attributes)[0]


def _sum(g: Builder, x: Tensor, dims: tuple[int, ...], shape: Shape) -> Tensor | None:
    first, last = dims[0], dims[-1]
    if x.dtype not in _SUMS or is_count(x) or any(x.shape[dim] != 1 for dim in range(first, last) if dim not in dims):
        return None
    lines = x.reshape([numel(x.shape[:first]), x.count(dims), numel(x.shape[last + 1 :])])
    return g.native(_SUMS[x.dtype], lines, g.sizes(shape), results=[(x.dtype, shape)])[0]


def _lines(x: Tensor, axis: int) -> Tensor:
    return x.reshape([numel(x.shape[:axis]), x.shape[axis], numel(x.shape[axis + 1 :])])


def _for_each_line(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return positions.reshape([1, positions.count(), 1]).expand([numel(x.shape[:axis]), positions.count(), 1])


def _without_check(index: Tensor, length: Size) -> tuple[Tensor, bool]:
    """The positions, and whether they may count from the end. The kernels can refuse that without `from_zero`."""
    if index.op is not Prim.WHERE or index.node is None:
        return index, True
    test, beyond, given = index.node.args
    is_check = test.op is Prim.LT and test.node.args[0] is given and test.node.args[1].is_full_of(0)
    return (given, False) if is_check and beyond.is_full_of(length) else (index, True)
