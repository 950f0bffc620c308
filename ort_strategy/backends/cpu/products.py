"""Gives matrix products to the native kernel, which reads views in place and adds an addend as it writes."""

from typing import Any

import torch

from ort_strategy.backends.cpu.bfloat16 import Bfloat16, as_stored
from ort_strategy.backends.cpu.symbolics import tuned
from ort_strategy.ir import (
    NATIVE_DOMAIN,
    Graph,
    Layout,
    Node,
    OnnxOp,
    Prim,
    Shape,
    Value,
    computing_dtype,
    layout_of,
    numel,
    same_size,
    values_in,
)
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.products import scaled_sum
from ort_strategy.ops.tensor import Scalar
from ort_strategy.passes.padding import needed_rows
from ort_strategy.passes.padding.positions import as_mask

aten = torch.ops.aten

# Prim.MATMUL, with a mask of the rows to compute and the attribute `bfloat16`. It too becomes a Product.
_MATMUL = OnnxOp("MatMul", NATIVE_DOMAIN)


def skip_padding(graph: Graph, results: int) -> None:
    """The products' symbolics are told which rows are needed."""
    for node, rows in needed_rows(graph, results).items():
        if computing_dtype(node.output.type.dtype) == torch.float32 and node.output.type.device.type == "cpu":
            node.kwargs = {**node.kwargs, "needed_rows": rows}
    graph.reconnect({})  # What the masks are made from moves up.


@tuned(aten.mm.default, aten.bmm.default)
def mm(g: Builder, a: Tensor, b: Tensor, *, needed_rows: Any = None) -> Tensor:
    kernels, shape = Bfloat16.of(a), (*a.shape[:-1], b.shape[-1])
    if a.shape[-1] == 0 or (kernels is Bfloat16.FLOAT32 and not needed_rows):
        return a @ b
    if kernels is Bfloat16.TORCH:
        op = aten.mm.default if a.rank == 2 else aten.bmm.default
        return _in_torch(g, op, a, b, shape=shape)
    rows = as_mask(g, needed_rows, a.shape[0]) if needed_rows else None
    operands = map(as_stored, (a, b)) if kernels is Bfloat16.NATIVE else (a, b)
    return g.native(_MATMUL.name, *operands, rows, results=[(a.dtype, shape)], bfloat16=kernels.value)[0]


@tuned(aten.addmm.default, aten.baddbmm.default)
def addmm(g: Builder, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar, **rows: Any) -> Tensor:
    if Bfloat16.of(a) is Bfloat16.TORCH and (beta, alpha, a.rank, bias.shape) == (1, 1, 2, b.shape[1:]):
        # addmm takes scalars, which torch's C interface cannot pass.
        return _in_torch(g, aten.linear.default, a, b.transpose(), bias, shape=g.result.shape)
    return scaled_sum(bias, mm(g, a, b, **rows), beta, alpha)


def _in_torch(g: Builder, op: Any, *operands: Tensor, shape: Shape) -> Tensor:
    halves = (x.to(torch.bfloat16) for x in operands)
    return g.torch_kernel(op, *halves, results=[(torch.bfloat16, shape)])[0].to(torch.float32)


def use_native_products(g: Builder) -> None:
    """In backward, rows of a gradient that are all zeros, as padding makes them, are left out of the work."""
    graph = g.graph
    flowing = graph.downstream_of_gradients()
    _leave_unrounded(graph, flowing)
    is_gradient = {node: [x in flowing for x in node.args[:2]] for node in graph.nodes if _is_product(node)}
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
        (a, b, rows, *_), depths = (*node.args, None), None
        match is_gradient[node]:
            case [True, False]:
                rows = nonzero_rows(a)
                depths = nonzero_rows(a.transpose()) if rows is None else None
            case [False, True]:
                depths = nonzero_rows(b)
        inputs = [*g.strided(a), *g.strided(b), *((None, None) if addend is None else g.strided(addend)), rows, depths]
        reshaped = None if shape == node.output.type.shape else g.sizes(shape)
        return g.native("Product", *inputs, reshaped, results=[(torch.float32, shape)], **node.kwargs)[0]

    def rule(node: Node) -> Value | None:
        if node in sums:
            product, position = sums[node]
            total = node.output.type.shape
            return multiply(product, total, node.args[position].expand(total).reshape(product.output.type.shape))
        return multiply(node, node.output.type.shape) if node in is_gradient else None

    g.rewrite(rule)


def _is_product(node: Node) -> bool:
    return node.op in (Prim.MATMUL, _MATMUL) and node.output.type.dtype == torch.float32


def _leave_unrounded(graph: Graph, gradients: set[Value]) -> None:
    """A gradient that a bfloat16 kernel has summed in float32 stays so. Eager rounds it only to store it."""
    roundings = (node for node in graph.nodes if node.op is Prim.ROUND and node.output in gradients)
    sums = {x.output: x.args[0] for x in roundings if _is_half_kernel(x.args[0].node)}
    if sums:
        graph.reconnect(sums)


def _is_half_kernel(node: Node | None) -> bool:
    return (
        node is not None
        and isinstance(node.op, OnnxOp)
        and bool(node.kwargs.get("bfloat16") or node.op.name.startswith("Half"))
    )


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
