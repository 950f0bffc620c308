"""How primitives look to the kernel, which sees every tensor as a matrix: its elements in order, cut into rows.

A reshape changes nothing in that picture. Pointwise primitives suit any cut, and the others each need their own.
"""

import enum
from dataclasses import dataclass, replace

import torch

from ort_strategy.ir import HALF_DTYPES, POINTWISE, REDUCTIONS, Layout, Node, Prim, Size, layout_of, numel, same_size

STORABLE = {torch.float32, torch.bfloat16, torch.float16, torch.bool}
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_MOVES = {Prim.COPY, Prim.WHERE, Prim.CONCAT}
_LOGICAL = {Prim.NOT, Prim.AND, Prim.OR, Prim.EQ, Prim.LT, Prim.LE, Prim.MAXIMUM, Prim.MINIMUM}


class Reduction(enum.Enum):
    """What a reduction combines: each row, each column, or everything."""

    ROWS = enum.auto()
    COLUMNS = enum.auto()
    ALL = enum.auto()


class Access(enum.Enum):
    """How an operand is made from its base."""

    WHOLE = enum.auto()
    REPEAT = enum.auto()  # Each element fills a row.
    SLICE = enum.auto()  # The same columns of every row.
    OTHER = enum.auto()  # Only a load from memory will do.


@dataclass(frozen=True)
class Read:
    """An operand, broadcast as its node needs it. Repeats and slices say how their wider side is cut."""

    layout: Layout
    access: Access
    rows: Size | None = None
    width: Size | None = None


def is_fusible(node: Node) -> bool:
    if node.op is Prim.DROPOUT_MASK:
        return True
    if node.op not in POINTWISE and node.op not in REDUCTIONS and node.op is not Prim.CONCAT:
        return False
    operand, result = node.args[-1].type.dtype, node.output.type.dtype
    if node.op is Prim.CAST:
        # A float64 too small for float32 is still true.
        is_loadable = operand in STORABLE | _INTEGERS or (operand == torch.float64 and result != torch.bool)
        return is_loadable and result in STORABLE
    if node.op is Prim.CONCAT and rows_of(node) == 1:
        return False  # Whole tensors end to end, which nothing copies faster than ONNX Runtime.
    if node.op in _MOVES:
        return operand in STORABLE
    return operand == torch.float32 or (operand == torch.bool and node.op in _LOGICAL)


def reduction_of(node: Node) -> Reduction | None:
    """None if the kernel cannot do this reduction in one step."""
    dims = node.kwargs["dims"]
    kept = [dim for dim, size in enumerate(node.output.type.shape) if size != 1]
    if node.op is Prim.SUM and not kept:
        return Reduction.ALL
    if all(dim < dims[0] for dim in kept):
        return Reduction.ROWS
    return Reduction.COLUMNS if node.op is Prim.SUM and kept[0] > dims[-1] else None


def rows_of(node: Node) -> Size | None:
    """The number of rows that `node` needs, or None if any will do."""
    shape = node.output.type.shape
    if node.op is Prim.CONCAT:
        return numel(shape[: node.kwargs["dim"]])
    if node.op not in REDUCTIONS or reduction_of(node) is Reduction.ALL:
        return None
    if reduction_of(node) is Reduction.ROWS:
        return numel(shape)
    return numel([node.args[0].type.shape[dim] for dim in node.kwargs["dims"]])


def sums_across_rows(node: Node) -> bool:
    """Whether the result of `node` is complete only when its kernel ends."""
    return node.op is Prim.SUM and reduction_of(node) is not Reduction.ROWS


def reads_of(node: Node) -> list[Read]:
    layouts = [layout_of(operand) for operand in node.args]
    if node.op is Prim.DROPOUT_MASK:
        return [Read(layouts[0], Access.OTHER)]
    if node.op in POINTWISE:
        layouts = [layout.expanded(node.output.type.shape) for layout in layouts]
    return [_classify(_before_widening(layout)) for layout in layouts]


def _before_widening(layout: Layout) -> Layout:
    """A kernel widens a half as it loads it, so the same elements are taken from before the cast if they can be."""
    cast = layout.base.node
    if cast is None or cast.op is not Prim.CAST or cast.output.type.dtype != torch.float32:
        return layout
    source = layout_of(cast.args[0])
    if source.base.type.dtype not in HALF_DTYPES:
        return layout
    if source.is_whole_base:
        return replace(layout, base=source.base)
    return (layout.is_whole_base and source.reshaped(layout.shape)) or layout


def _classify(layout: Layout) -> Read:
    if layout.is_whole_base:
        return Read(layout, Access.WHOLE)
    elements = numel(layout.base.type.shape)
    match layout.runs():
        case [(rows, 1), (width, 0)] if same_size(rows, elements):
            return Read(layout, Access.REPEAT, rows, width)
        case [(rows, width), (_, 1)] | [(rows, width)] if same_size(rows * width, elements):
            return Read(layout, Access.SLICE, rows, width)
    return Read(layout, Access.OTHER)
