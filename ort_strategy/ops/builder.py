"""The `g` that every symbolic receives: it adds primitives and ONNX operators to the graph being lowered."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import (
    NATIVE_DOMAIN,
    Graph,
    Node,
    OnnxOp,
    Origin,
    Prim,
    Shape,
    Size,
    TensorType,
    TorchKernel,
    Value,
    layout_of,
)
from ort_strategy.ir.graph import exact
from ort_strategy.ir.operators import POINTWISE, REDUCTIONS
from ort_strategy.ir.types import plain, same_shape
from ort_strategy.ops.backend import Backend
from ort_strategy.ops.onnx_types import infer_dtypes
from ort_strategy.ops.tensor import Operand, Scalar, Tensor
from ort_strategy.torch_compat.private import OpOverload

_PREDICATES = {Prim.ISNAN, Prim.EQ, Prim.LT, Prim.LE}
_IN_ANY_ORDER = (POINTWISE | REDUCTIONS | {Prim.CONCAT}) - {Prim.COPY}


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Sizes other than 1 are equal, or tracing would have failed."""
    aligned = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in aligned)[::-1]


class Builder:
    """Appends nodes to `graph`. Asked for the same primitive twice, it makes it once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graph = Graph()
        self.origin = Origin()
        self.results: Sequence[Any] = ()
        """The types that torch traced for the results of the operator being lowered."""
        self.traced_dtypes: dict[Tensor, torch.dtype] = {}
        """The dtypes that its arguments have in torch. A half arrives in the dtype it is computed in."""
        self._known: dict[Hashable, Tensor] = {}
        self._follows_operands = True

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def own_symbolic(self, key: Any) -> Any:
        """The back end's, if it has one."""
        table = self.backend.symbolics
        return table.get(key) or (table.get(key.name()) if isinstance(key, OpOverload) else None)

    def apply(self, key: Any, built_in: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the back end's symbolic for `key`, or `built_in` if it has none or that passes."""
        own = self.own_symbolic(key)
        result = own(self, *args, **kwargs) if own else NotImplemented
        if result is NotImplemented and built_in is None:
            raise UnsupportedError("it has no symbolic for these arguments")
        return built_in(self, *args, **kwargs) if result is NotImplemented else result

    def scalar(self, value: Scalar, dtype: torch.dtype) -> Tensor:
        return self.primitive(Prim.SCALAR, [], dtype, (), value=plain(value))

    def full(self, shape: Sequence[Size], value: Scalar, dtype: torch.dtype) -> Tensor:
        return self.scalar(value, dtype).expand(shape)

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        """A 1-D int64 tensor, as ONNX wants for shapes, axes and bounds."""
        return self.primitive(Prim.SIZES, [], torch.int64, (len(sizes),), sizes=tuple(map(plain, sizes)))

    def constant(self, value: torch.Tensor) -> Tensor:
        return self.add(Prim.CONSTANT, [], [self._type(value.dtype, value.shape)], {"value": value})[0]

    def tensor(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        """`operand`, tensor or scalar, as a tensor of `dtype`."""
        return operand.to(dtype) if isinstance(operand, Tensor) else self.scalar(operand, dtype)

    def pointwise(self, prim: Prim, *operands: Operand) -> Tensor:
        tensors = self._alike(operands)
        dtype = torch.bool if prim in _PREDICATES else tensors[0].dtype
        return self.primitive(prim, tensors, dtype, broadcast_shapes(*(x.shape for x in tensors)))

    def where(self, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
        tensors = [condition, *self._alike((chosen, otherwise))]
        return self.primitive(Prim.WHERE, tensors, tensors[1].dtype, broadcast_shapes(*(x.shape for x in tensors)))

    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        first, *others = [x for x in tensors if x.shape[dim] != 0] or tensors[:1]
        if not others:
            return first
        dim = first.dim(dim)
        shape = (*first.shape[:dim], sum(x.shape[dim] for x in tensors), *first.shape[dim + 1 :])
        return self.primitive(Prim.CONCAT, [first, *others], first.dtype, shape, dim=dim)

    def op(
        self,
        name: str,
        *inputs: "Operand | Sequence[Size] | None",
        shape: Sequence[Size] | None = None,
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Tensor:
        """An ONNX operator with one result: `g.op("Erf", x)`, or `g.op("com.microsoft::Inverse", x)`.

        Numbers become tensors of the first tensor's dtype, and lists become int64 tensors. Without `shape`, the
        result can only be given to another ONNX operator or returned. `dtype` is inferred if it is left out.
        """
        return self.ops(name, *inputs, results=[(dtype, shape)], **attributes)[0]

    def ops(
        self,
        name: str,
        *inputs: "Operand | Sequence[Size] | None",
        results: Sequence[tuple[torch.dtype | None, Sequence[Size] | None]],
        **attributes: Any,
    ) -> tuple[Tensor, ...]:
        """Like `op`, for an operator with several results. Each is described by its dtype and shape."""
        domain, _, name = name.rpartition("::")
        op = OnnxOp(name, domain)
        like = next((x.dtype for x in inputs if isinstance(x, Tensor)), torch.float32)
        tensors = [self._onnx_input(x, like) for x in inputs]
        dtypes = [dtype for dtype, _ in results]
        if None in dtypes:
            inferred = infer_dtypes(op, [None if x is None else x.dtype for x in tensors], attributes, len(results))
            dtypes = [stated or guess for stated, guess in zip(dtypes, inferred, strict=True)]
        types = [self._type(dtype or like, shape or ()) for dtype, (_, shape) in zip(dtypes, results, strict=True)]
        outputs = self.add(op, tensors, types, attributes)
        for output, (_, shape) in zip(outputs, results, strict=True):
            output.shaped = shape is not None
        return outputs

    def native(
        self,
        name: str,
        *inputs: "Tensor | None",
        results: Sequence[tuple[torch.dtype, Sequence[Size]]],
        **attributes: Any,
    ) -> tuple[Tensor, ...]:
        """One of the package's own CPU kernels."""
        return self.ops(f"{NATIVE_DOMAIN}::{name}", *inputs, results=results, **attributes)

    def torch_kernel(
        self, op: Any, *args: Any, results: Sequence[tuple[torch.dtype, Sequence[Size]]], **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """One of torch's operators, inside the session. `args` are all its positional arguments."""
        return self.add(TorchKernel(op), args, [self._type(*result) for result in results], kwargs)

    def strided(self, x: Value) -> tuple[Tensor, Tensor | None]:
        """The two inputs by which a native kernel reads `x` in place, whatever view it is."""
        layout = layout_of(x)
        assert isinstance(layout.base, Tensor)
        if layout.is_contiguous and same_shape(layout.shape, layout.base.shape):
            return layout.base, None
        return layout.base, self.sizes([layout.offset, *layout.shape, *layout.strides])

    def primitive(
        self, prim: Prim, inputs: Sequence[Tensor], dtype: torch.dtype, shape: Sequence[Size], **parameters: Any
    ) -> Tensor:
        """The result is contiguous, unless the back end has it follow the order in which an operand is stored."""
        rank = len(shape)
        operands = inputs if self._follows_operands and prim in _IN_ANY_ORDER else ()
        order = self.backend.memory_order([layout_of(x) for x in operands if x.rank == rank])
        if order is None:
            return self._contiguous(prim, inputs, dtype, shape, parameters)
        inputs = [x.reshape((1,) * (rank - x.rank) + x.shape).permute(order) if x.rank else x for x in inputs]
        if prim is Prim.CONCAT:
            parameters = {"dim": order.index(parameters["dim"])}
        elif prim in REDUCTIONS:
            parameters = {"dims": tuple(sorted(map(order.index, parameters["dims"])))}
        result = self._contiguous(prim, inputs, dtype, [shape[dim] for dim in order], parameters)
        return result.unpermute(order)

    def _contiguous(
        self,
        prim: Prim,
        inputs: Sequence[Tensor],
        dtype: torch.dtype,
        shape: Sequence[Size],
        parameters: dict[str, Any],
    ) -> Tensor:
        result = self._type(dtype, shape)
        key = (prim, *inputs, result, *map(exact, parameters.values()))
        if key not in self._known:
            self._known[key] = self.add(prim, inputs, [result], parameters)[0]
        return self._known[key]

    def add(
        self, op: Any, args: Sequence[Any], types: Sequence[TensorType], kwargs: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        """Append a node just as described."""
        outputs = tuple(Tensor(result, g=self) for result in types)
        self.graph.nodes.append(Node(op, tuple(args), kwargs, outputs, self.origin))
        return outputs

    def rewrite(self, rule: Callable[[Node], Value | Sequence[Any] | None]) -> None:
        """`Graph.rewrite`, for a rule that builds with this builder."""

        def visit(node: Node) -> Value | Sequence[Any] | None:
            self.origin = node.origin
            return rule(node)

        self._follows_operands = False  # A pass asks for the very order that it needs.
        self._known.clear()
        self.graph.rewrite(visit)
        self._known.clear()

    def discard_after(self, length: int) -> None:
        """Take back every node but the first `length`."""
        discarded = set(self.graph.nodes[length:])
        del self.graph.nodes[length:]
        if discarded:
            self._known = {key: value for key, value in self._known.items() if value.node not in discarded}

    def _type(self, dtype: torch.dtype, shape: Sequence[Size]) -> TensorType:
        return TensorType(dtype, tuple(map(plain, shape)), self.backend.device)

    def _alike(self, operands: Sequence[Operand]) -> list[Tensor]:
        dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
        if len(dtypes) != 1:
            raise TypeError(f"operands need one dtype between them, not {dtypes or 'none'}: use `.to(dtype)`")
        dtype = dtypes.pop()
        return [self.tensor(x, dtype) for x in operands]

    def _onnx_input(self, operand: "Operand | Sequence[Size] | None", dtype: torch.dtype) -> Tensor | None:
        if operand is None or isinstance(operand, Tensor):
            return operand
        return self.sizes(operand) if isinstance(operand, Sequence) else self.scalar(operand, dtype)
