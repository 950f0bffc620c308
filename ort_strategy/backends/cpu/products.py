"""Gives float32 matrix products to the native kernel, which reads views in place and adds an addend as it writes."""

import torch

from ort_strategy.ir import Graph, Layout, Node, Prim, Shape, Value, layout_of, numel, same_size, values_in
from ort_strategy.ops import Builder, Tensor


def use_native_products(g: Builder) -> None:
    """In backward, rows of a gradient that are all zeros, as padding makes them, are left out of the work."""
    graph = g.graph
    flowing = graph.downstream(graph.inputs[len(graph.inputs) - graph.gradients :])
    is_gradient = {node: [x in flowing for x in node.args] for node in graph.nodes if _is_product(node)}
    sums = _foldable_sums(graph)
    masks: dict[Layout, Tensor] = {}

    def nonzero_rows(x: Tensor) -> Tensor | None:
        layout = layout_of(x)
        if x.rank != 2 or layout.strides[1] != 1:
            return None
        if layout not in masks:
            (masks[layout],) = g.native("NonzeroRows", *g.strided(x), results=[(torch.bool, x.shape[:1])])
        return masks[layout]

    def multiply(node: Node, shape: Shape, addend: Tensor | None = None) -> Tensor:
        g.origin = node.origin
        (a, b), rows, depths = node.args, None, None
        match is_gradient[node]:
            case [True, False]:
                rows = nonzero_rows(a)
                depths = nonzero_rows(a.transpose()) if rows is None else None
            case [False, True]:
                depths = nonzero_rows(b)
        inputs = [*g.strided(a), *g.strided(b), *((None, None) if addend is None else g.strided(addend)), rows, depths]
        reshaped = None if shape == node.output.type.shape else g.sizes(shape)
        return g.native("Product", *inputs, reshaped, results=[(torch.float32, shape)])[0]

    def rule(node: Node) -> Value | None:
        if node in sums:
            product, position = sums[node]
            total = node.output.type.shape
            return multiply(product, total, node.args[position].expand(total).reshape(product.output.type.shape))
        return multiply(node, node.output.type.shape) if node in is_gradient else None

    g.rewrite(rule)


def _is_product(node: Node) -> bool:
    return node.op is Prim.MATMUL and node.output.type.dtype == torch.float32


def _foldable_sums(graph: Graph) -> dict[Node, tuple[Node, int]]:
    """The additions that are all that a product is used for, each with that product and the position of the addend."""
    users, outputs = graph.users(), set(values_in(graph.outputs))
    position = {node: index for index, node in enumerate(graph.nodes)}
    sums = {}
    for product in filter(_is_product, graph.nodes):
        value = product.output
        while len(users[value]) == 1 and value not in outputs and users[value][0].op is Prim.RESHAPE:
            value = users[value][0].output
        if len(users[value]) != 1 or value in outputs or users[value][0].op is not Prim.ADD:
            continue
        (addition,) = users[value]
        side = int(addition.args[0] is value)
        addend = layout_of(addition.args[side])
        # Waiting for a later addend would keep the product's operands alive.
        is_ready = addend.base.node is None or position[addend.base.node] < position[product]
        if is_ready and _has_rows_of(addend, addition.output, product.output):
            sums[addition] = product, side
    return sums


def _has_rows_of(addend: Layout, total: Value, product: Value) -> bool:
    """Whether the addend, broadcast to the total, is a view with the product's shape and contiguous rows."""
    shape = total.type.shape
    broadcast = addend.expanded(shape)
    rows = broadcast.reshaped(product.type.shape) if same_size(numel(shape), numel(product.type.shape)) else None
    return rows is not None and rows.strides[-1] == 1
