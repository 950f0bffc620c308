"""The gradient of an embedding, as one kernel."""

from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ir import NATIVE_DOMAIN, Node, OnnxOp, Prim, Size, Value, numel, same_shape, values_in
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.scattering import sum_rows

_EMBEDDING_GRAD = OnnxOp("EmbeddingGrad", NATIVE_DOMAIN)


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
