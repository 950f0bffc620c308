"""The gradient of an embedding, as one kernel."""

from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ir import NATIVE_DOMAIN, Node, OnnxOp, Prim, Size, Value, layout_of, numel, same_shape, values_in
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.indexing import from_either_end
from ort_strategy.ops.scattering import sum_rows

_EMBEDDING_GRAD = OnnxOp("EmbeddingGrad", NATIVE_DOMAIN)
_GATHER = OnnxOp("Gather")


@native(sum_rows)
def embedding_grad(g: Builder, terms: Tensor, positions: Tensor, length: Size) -> Any:
    if terms.dtype != torch.float32:
        return NotImplemented
    rows = terms.reshape([terms.shape[0], numel(terms.shape[1:])])
    results = [(terms.dtype, (length, rows.shape[1]))]
    (total,) = g.native(_EMBEDDING_GRAD.name, rows, positions, g.sizes([length]), results=results)
    return total.reshape((length, *terms.shape[1:]))


def fold_addends(g: Builder) -> None:
    """For a table that is tied to the output layer, the kernel starts from its other gradient, in place of zeros.

    That spares one tensor of its size, and a pass over it.
    """
    users, outputs = g.graph.users(), set(values_in(g.graph.outputs))

    def rule(node: Node) -> Value | None:
        if node.op is not Prim.ADD or not same_shape(node.args[0].shape, node.args[1].shape):
            return None
        for lookups, addend in (node.args, node.args[::-1]):
            is_only_added = users[lookups] == [node] and lookups not in outputs and lookups is not addend
            if lookups.op == _EMBEDDING_GRAD and is_only_added:
                results = [(lookups.dtype, lookups.shape)]
                return g.native(_EMBEDDING_GRAD.name, *lookups.node.args, addend, results=results)[0]
        return None

    g.rewrite(rule)


def fold_gathers(g: Builder) -> None:
    """A graph network sums rows that it has just gathered, one for each edge. The kernel reads them where they are."""

    def rule(node: Node) -> Value | None:
        if node.op != _EMBEDDING_GRAD or not (layout := layout_of(node.args[0])).is_contiguous:
            return None
        gather, (terms, positions, length, *addend) = layout.base.node, node.args
        if gather is None or gather.op != _GATHER or gather.kwargs["axis"] or not layout.is_whole_base:
            return None
        table, picks = gather.args
        if table.rank != 2 or not same_shape(terms.shape, (picks.count(), table.shape[1])):
            return None
        inputs = table, positions, length, *(addend or [None]), from_either_end(g, picks, table.shape[0])
        return g.native(_EMBEDDING_GRAD.name, *inputs, results=[(terms.dtype, node.output.type.shape)])[0]

    g.rewrite(rule)
