"""Spares an embedding that is tied to the output layer one tensor of its size, and a pass over it."""

from ort_strategy.ir import NATIVE_DOMAIN, Node, OnnxOp, Prim, Value, same_shape, values_in
from ort_strategy.symbolics import Builder

_EMBEDDING_GRAD = OnnxOp("EmbeddingGrad", NATIVE_DOMAIN)


def fold_addends(g: Builder) -> None:
    """The kernel for the gradient of the lookups starts from the other gradient of the table, in place of zeros."""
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
