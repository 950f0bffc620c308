"""Applies symbolics to an ATen graph. What has none stays as it is, and runs in torch.

A value may be needed on both sides, so each has up to two forms. In ONNX Runtime it is contiguous, and of the computing
dtype unless the back end holds halves. In torch it has the dtype and strides that were traced, and shares memory
exactly where eager's would.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ort_strategy.diagnostics.flops import Count
from ort_strategy.diagnostics.statistics import Fallback
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import (
    NATIVE_DOMAIN,
    SOURCES,
    Graph,
    Node,
    OnnxOp,
    Prim,
    TensorType,
    TorchKernel,
    Value,
    computing_dtype,
    layout_of,
    map_arguments,
    values_in,
)
from ort_strategy.ir.arithmetic import operations_of
from ort_strategy.ir.graph import leaves, substitute
from ort_strategy.ir.layout import root_of
from ort_strategy.ops import Builder, KeptInTorch, Tensor, symbolic_for
from ort_strategy.ops.backend import Backend
from ort_strategy.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT
from ort_strategy.ops.families import CONVOLUTIONS, PRODUCTS
from ort_strategy.ops.onnx_types import ONNX_DTYPES
from ort_strategy.ops.random import SEED
from ort_strategy.ops.registrations import user_symbolics
from ort_strategy.ops.registry import Refusal, Symbolic
from ort_strategy.passes.subgraphs import SUBGRAPH
from ort_strategy.torch_compat.operators import is_view

aten = torch.ops.aten

_READS_STORAGE = {aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default}
# A tensor from outside, such as a gradient, need not have the strides that `view` was traced with.
_ANY_STRIDES = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_MAX_POOLING = {aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default}
_TAKE_HALVES = {*PRODUCTS, *CONVOLUTIONS, *_MAX_POOLING, aten.mm.dtype, aten.clone.default, aten._to_copy.default}
# A symbolic that calls one of these only arranges its operands, so the report counts the operator as torch's.
_DO_THE_WORK = {*PRODUCTS, *CONVOLUTIONS, *_MAX_POOLING, aten.mm.dtype, aten.linear.default}
# torch has no kernels for the package's other operators.
_ALSO_IN_TORCH = {SUBGRAPH, CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT}
TUNED_IN_TORCH = "the session calls torch's kernel, which is tuned for this device"


@dataclass(frozen=True)
class Placement:
    """Where the operators of an ATen graph went."""

    ort_nodes: int
    fallbacks: list[Fallback]
    """One for each node left in torch."""
    operations_in_torch: Count

    @classmethod
    def total(cls, parts: Sequence["Placement"]) -> "Placement":
        fallbacks = [fallback for part in parts for fallback in part.fallbacks]
        return cls(sum(x.ort_nodes for x in parts), fallbacks, sum(x.operations_in_torch for x in parts))


def lower(graph: Graph, backend: Backend, refusal: str | None = None, passed: int = 0) -> tuple[Builder, Placement]:
    """Lower `graph` into a new builder's. Given a `refusal`, leave every node in torch for that reason.

    The last `passed` outputs are only read by other plans. So they may lie in any order, and share memory.
    """
    lowering = _Lowering(graph, backend, refusal)
    for node in graph.nodes:
        lowering.visit(node)
    return lowering.finish(passed)


def runs_on_ort(node: Node) -> bool:
    return isinstance(node.op, Prim | OnnxOp | TorchKernel)


class _Lowering:
    def __init__(self, graph: Graph, backend: Backend, refusal: str | None) -> None:
        self._source = graph
        self._g = Builder(backend)
        self._fallbacks: dict[Node, Fallback] = {}
        self._translated: set[Node] = set()
        self._refusal = refusal
        self._storage_matters = _nodes_with_visible_storage(graph)
        self._in_ort: dict[Value, Tensor] = {}
        self._in_torch: dict[Value, Tensor] = {}
        self._handed_over: set[Value] = set()
        self._g.graph.inputs = [self._torch_result(item) for item in graph.inputs]
        self._g.graph.gradients = graph.gradients

    def visit(self, node: Node) -> None:
        self._g.origin = node.origin
        if node.op is SEED:
            self._keep(node)
            return
        fallback = functools.partial(Fallback, node.origin.op, source=node.origin.source)
        try:
            added = self._translate(node)
        except KeptInTorch as refusal:
            self._fallbacks[self._keep(node)] = fallback(str(refusal), deliberate=True)
        except UnsupportedError as refusal:
            joins_session = not self._refusal and self._g.backend.calls_in_session(node)
            self._fallbacks[self._call(node) if joins_session else self._keep(node)] = fallback(str(refusal))
        else:
            kernels = (each for each in added if isinstance(each.op, TorchKernel))
            if kernel := next((each for each in kernels if each.op.op in _DO_THE_WORK), None):
                self._fallbacks[kernel] = fallback(TUNED_IN_TORCH, deliberate=True)
            else:
                self._translated.add(node)

    def finish(self, passed: int) -> tuple[Builder, Placement]:
        outputs, returned = self._source.outputs, len(self._source.outputs) - passed
        self._g.graph.outputs = [*self._for_torch(outputs[:returned]), *map(self._pass_on, outputs[returned:])]
        self._g.graph.prune()
        fallbacks = [self._fallbacks[node] for node in self._g.graph.nodes if node in self._fallbacks]
        in_torch = operations_of(node for node in self._source.nodes if node not in self._translated)
        return self._g, Placement(len(self._translated), fallbacks, in_torch)

    def _translate(self, node: Node) -> list[Node]:
        """The nodes that its symbolic adds."""
        g = self._g
        needs_session = getattr(node.op, "namespace", None) == NATIVE_DOMAIN and node.op not in _ALSO_IN_TORCH
        if self._refusal and not needs_session:
            raise UnsupportedError(self._refusal)
        if node.binds:
            raise KeptInTorch("it gives a size or a number that depends on the data")
        if node.ordered:
            raise KeptInTorch("it draws from torch's generator, checks a condition, or has another effect")
        if not all(value.type.strided for value in [*node.inputs, *values_in(node.outputs)]):
            raise KeptInTorch("ONNX Runtime has no sparse tensors")
        if node in self._storage_matters:
            raise KeptInTorch("as_strided reads the storage that torch gives its result")
        symbolic = _symbolic(node.op, g)
        _check_tensors(node, g.backend)
        operands = {value: self._operand(node, value) for value in node.inputs}
        args, kwargs = substitute((node.args, node.kwargs), operands)
        g.results = [self._computing_type(item.type) if isinstance(item, Value) else None for item in node.outputs]
        g.traced_dtypes = {operand: value.type.dtype for value, operand in operands.items()}
        if all(result and 0 in result.shape for result in g.results):
            symbolic = _nothing
        start = len(g.graph.nodes)
        try:
            returned = list(leaves([symbolic(g, *args, **kwargs)]))
            if len(returned) != len(node.outputs):
                raise TypeError(f"the symbolic of {node.op} gave {len(returned)} results for {len(node.outputs)}")
            pairs = zip(node.outputs, returned, strict=True)
            results = {old: self._conform(new, old.type, node) for old, new in pairs if isinstance(old, Value)}
            g.backend.check(node, g.graph.nodes[start:], custom=node.op is SUBGRAPH or node.op in user_symbolics())
        except (UnsupportedError, KeptInTorch):
            g.discard_after(start)
            raise
        self._in_ort.update(results)
        return g.graph.nodes[start:]

    def _conform(self, result: Any, traced: TensorType, node: Node) -> Tensor:
        """Give a symbolic's result the traced shape and dtype, which spares symbolics the last reshape and cast."""
        g = self._g
        if not isinstance(result, Tensor):
            raise TypeError(f"the symbolic of {node.op} gave {result!r} where a tensor is needed")
        if not result.shaped:
            result = g.op("Reshape", result, list(traced.shape), shape=traced.shape, dtype=result.dtype, allowzero=1)
        if g.backend.holds_halves:
            return result.reshape(traced.shape).to(traced.dtype)
        computing = computing_dtype(traced.dtype)
        result = result.reshape(traced.shape).to(computing)
        is_exact = computing == traced.dtype or result.stands_for(traced.dtype)
        return result if is_exact else g.primitive(Prim.ROUND, [result], computing, result.shape, to=traced.dtype)

    def _computing_type(self, traced: TensorType) -> TensorType:
        return replace(traced, dtype=computing_dtype(traced.dtype))

    def _keep(self, node: Node) -> Node:
        args, kwargs = self._for_torch((node.args, node.kwargs))
        outputs = tuple(map(self._torch_result, node.outputs))
        op = _ANY_STRIDES.get(node.op, node.op)
        self._g.graph.nodes.append(Node(op, args, kwargs, outputs, node.origin, node.ordered, node.binds))
        return self._g.graph.nodes[-1]

    def _call(self, node: Node) -> Node:
        """Have the session call torch's kernel."""
        operands = {value: self._as_traced(value) for value in node.inputs}
        args, kwargs = substitute((node.args, node.kwargs), operands)
        results = {x: Tensor(replace(x.type, order=None, dense=True), g=self._g) for x in values_in(node.outputs)}
        outputs = substitute(node.outputs, results)
        call = Node(TorchKernel(node.op), args, kwargs, outputs, node.origin, node.ordered, node.binds)
        self._g.graph.nodes.append(call)
        self._in_ort.update((old, self._widened(new)) for old, new in results.items())
        return call

    def _as_traced(self, value: Value) -> Tensor:
        """Strides can change what an operator means: a factorisation is of the transpose if that is quicker."""
        order = value.type.order or range(len(value.type.shape))
        physical = self._for_ort(value).to(value.type.dtype).permute(order)
        return (physical if layout_of(physical).is_contiguous else physical.copy()).unpermute(order)

    def _torch_result(self, item: Any) -> Any:
        if not isinstance(item, Value):
            return item
        self._in_torch[item] = Tensor(item.type, g=self._g)
        return self._in_torch[item]

    def _operand(self, node: Node, item: Value) -> Tensor:
        takes_halves = self._g.backend.holds_halves and (node.op in _TAKE_HALVES or is_view(node.op))
        return self._for_ort(item) if takes_halves else self._widened(self._for_ort(item))

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(computing_dtype(tensor.dtype))

    def _for_ort(self, item: Value) -> Tensor:
        if item not in self._in_ort:
            tensor, order = self._in_torch[item], item.type.order
            if order:
                # Sessions take contiguous tensors, and in this order it is one.
                physical = TensorType(tensor.dtype, tuple(tensor.shape[dim] for dim in order), tensor.type.device)
                (tensor,) = self._g.add(aten.permute.default, [tensor, list(order)], [physical], {})
                tensor = tensor.unpermute(order)
            self._in_ort[item] = tensor if self._g.backend.holds_halves else self._widened(tensor)
        return self._in_ort[item]

    def _for_torch(self, arguments: Any) -> Any:
        for value in values_in(arguments):
            if value not in self._in_torch:
                assert value.node is not None
                if is_view(value.op):
                    self._view_in_torch(value, value.node)
                elif not value.node.inputs:
                    self._keep(value.node)  # torch makes it without waiting for a session.
                else:
                    self._in_torch[value] = self._hand_over(value, value.type, may_share=False)
        return map_arguments(lambda item: self._in_torch[item] if isinstance(item, Value) else item, arguments)

    def _view_in_torch(self, value: Value, node: Node) -> None:
        """A view that leaves a session is a copy, so its root leaves instead, and torch takes the view."""
        root = root_of(value)
        self._for_torch(root)
        tensor = self._in_torch[root]
        if root in self._in_ort and tensor.node and runs_on_ort(tensor.node):
            layout = layout_of(self._in_ort[value]) if value in self._in_ort else None
            if layout and layout.base is tensor:
                self._in_torch[value] = self._window(tensor, value.type, layout.strides, layout.offset)
                return
        self._keep(node)

    def _pass_on(self, value: Value) -> Tensor:
        if value.node in self._translated and value in self._in_ort:
            order = self._g.backend.memory_order([layout_of(self._in_ort[value])])
            if value not in self._in_torch or order != value.type.order:
                return self._hand_over(value, replace(value.type, order=order), may_share=True)
        return self._for_torch(value)

    def _hand_over(self, value: Value, wanted: TensorType, *, may_share: bool) -> Tensor:
        """A value computed in a session, as a tensor of the `wanted` type."""
        physical = self._in_ort[value].permute(wanted.order or range(len(wanted.shape))).to(wanted.dtype)
        layout = layout_of(physical)
        base = layout.base
        is_computed = base.node is not None and runs_on_ort(base.node) and base.op not in SOURCES
        if not is_computed or not layout.is_whole_base:
            base = physical.copy()
        if base in self._handed_over and not may_share:  # `copy` would give the same one again.
            (base,) = self._g.add(Prim.COPY, [physical], [physical.type], {})
        assert isinstance(base, Tensor)
        self._handed_over.add(base)
        return self._window(base, wanted, wanted.strides, 0)

    def _window(self, base: Tensor, traced: TensorType, strides: Any, offset: Any) -> Tensor:
        if (traced.shape, tuple(strides), offset) == (base.shape, base.type.strides, 0):
            return base
        return self._g.add(aten.as_strided.default, [base, list(traced.shape), list(strides), offset], [traced], {})[0]


def _symbolic(op: Any, g: Builder) -> Symbolic:
    if op in user_symbolics():
        return user_symbolics()[op]
    if isinstance(first := g.own_symbolic(op) or symbolic_for(op), Refusal):
        raise KeptInTorch(first.reason)  # Whatever its dtypes: flash attention keeps its random state in uint64.
    if first is None:
        raise UnsupportedError("it has no symbolic")
    return lambda g, /, *args, **kwargs: g.apply(op, symbolic_for(op), *args, **kwargs)


def _check_tensors(node: Node, backend: Backend) -> None:
    for value in [*node.inputs, *values_in(node.outputs)]:
        if value.type.device != backend.device:
            raise KeptInTorch(f"it uses a tensor on {value.type.device}, and the graph runs on {backend.device}")
        if value.type.dtype not in ONNX_DTYPES:
            raise UnsupportedError(f"ONNX Runtime has no {value.type.dtype}")


def _nothing(g: Builder, *_: Any, **__: Any) -> list[Tensor]:
    """Stands in for any symbolic whose results are empty."""
    return [g.full(result.shape, 0, result.dtype) for result in g.results]


def _nodes_with_visible_storage(graph: Graph) -> set[Node]:
    """The nodes whose results have gaps or an offset that an `as_strided` further on depends upon."""
    found = set()
    for node in graph.nodes:
        value = node.args[0] if node.op in _READS_STORAGE else None
        while value and value.node and (is_view(value.op) or not value.type.dense) and value.node.inputs:
            if not is_view(value.op):
                found.add(value.node)
            value = value.node.inputs[0]
    return found
