"""Restates in the kernel's terms what it could not otherwise take."""

from ort_strategy.ir import REDUCTIONS, VIEWS, Node, OnnxOp, Prim, Value, layout_of
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.tensor import Tensor
from ort_strategy.passes.fusion.rows import STORABLE, is_fusible, reduction_of


def prepare(g: Builder) -> None:
    g.rewrite(_split_reduction)
    g.rewrite(_copy_views)


def _split_reduction(node: Node) -> Value | None:
    """Trailing dimensions are reduced first, so that a batch norm reads its input in order."""
    if node.op not in REDUCTIONS or not is_fusible(node):
        return None
    x, dims = node.args[0], node.kwargs["dims"]
    # One long row would be reduced by one thread.
    is_long_row = node.op is Prim.MAX and len(dims) > 1 and all(size == 1 for size in node.output.type.shape)
    if reduction_of(node) and not is_long_row:
        return None
    reduce = Tensor.sum if node.op is Prim.SUM else Tensor.max
    kept = [dim for dim in range(x.rank) if dim not in dims and x.shape[dim] != 1]
    trailing = [dim for dim in dims if dim > kept[-1]] if kept else dims[-1:]
    others = [dim for dim in dims if dim not in trailing]
    x = reduce(x, trailing)
    rest = [dim for dim in range(x.rank) if dim not in others]
    if node.op is Prim.SUM:
        x = reduce(x.permute([*others, *rest]), range(len(others)))
    else:
        x = reduce(x.permute([*rest, *others]), range(len(rest), x.rank))
    # Only a value with memory of its own can leave the session.
    return x.reshape(node.output.type.shape).copy()


def _copy_views(node: Node) -> None:
    """An ONNX operator needs its inputs contiguous. One copy replaces an operator for each view of a chain."""
    if isinstance(node.op, OnnxOp):
        node.args = tuple(None if x is None else _contiguous(x) for x in node.args)


def _contiguous(x: Tensor) -> Tensor:
    if x.op not in VIEWS:
        return x
    layout = layout_of(x)
    assert isinstance(layout.base, Tensor)
    if layout.is_whole_base:
        return layout.base.reshape(x.shape)  # Transposes that cancel out would each be run.
    return x.copy() if x.dtype in STORABLE else x
