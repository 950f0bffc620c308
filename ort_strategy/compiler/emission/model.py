"""Turns a run of lowered nodes into a serialised ONNX model."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir

from ort_strategy.compiler.emission.primitives import RULES
from ort_strategy.compiler.emission.writer import Writer
from ort_strategy.ir import SOURCES, VIEWS, Node, OnnxOp, Prim, Shape, Value
from ort_strategy.runtime.plan import Feed
from ort_strategy.runtime.target import Target
from ort_strategy.symbolics.onnx_types import ONNX_DTYPES, OPSET

_IR_VERSION = 9


@dataclass(frozen=True)
class Model:
    serialised: bytes
    inputs: tuple[Value, ...]
    feeds: tuple[Feed, ...]


def emit(nodes: Sequence[Node], outputs: Sequence[Value], target: Target, declare_shapes: bool = True) -> Model:
    """Views and sources are not listed in `nodes`: they are written where needed. Other values become inputs."""
    emitter = _Emitter(target)
    for node in nodes:
        emitter.write(node)
    return emitter.finish(outputs, declare_shapes)


class _Emitter:
    def __init__(self, target: Target) -> None:
        self._writer = Writer(target)
        self._written: dict[Value, onnx_ir.Value] = {}
        self._inputs: list[Value] = []

    def write(self, node: Node) -> None:
        if node.op is Prim.MATMUL:
            results = [self._product(node)]
        else:
            inputs = [None if value is None else self._read(value) for value in node.args]
            self._writer.origin = node.origin
            if isinstance(node.op, OnnxOp):
                written = self._writer.node(node.op.name, inputs, node.kwargs, node.op.domain, len(node.outputs))
                results = list(written.outputs)
            else:
                results = [RULES[node.op](self._writer, node, *inputs)]
        for value, result in zip(node.outputs, results, strict=True):
            result.dtype = ONNX_DTYPES[value.type.dtype]
            self._written[value] = result

    def finish(self, outputs: Sequence[Value], declare_shapes: bool) -> Model:
        writer = self._writer
        results = [self._read(value) for value in outputs]
        for value in [*self._inputs, *outputs]:
            self._written[value].shape = _onnx_shape(value.type.shape) if declare_shapes else None
        graph = onnx_ir.Graph(
            [*(self._written[value] for value in self._inputs), *writer.feeds.values()],
            results,
            nodes=writer.nodes,
            initializers=writer.initializers,
            opset_imports={node.domain: 1 for node in writer.nodes} | {"": OPSET},
            name="ort_strategy",
        )
        model = onnx_ir.Model(graph, ir_version=_IR_VERSION, producer_name="ort-strategy")
        return Model(onnx_ir.to_proto(model).SerializeToString(), tuple(self._inputs), tuple(writer.feeds))

    def _read(self, value: Value) -> onnx_ir.Value:
        if value not in self._written:
            if value.node and (value.op in VIEWS or value.op in SOURCES):
                self.write(value.node)
            else:
                self._written[value] = onnx_ir.val(f"input_{len(self._inputs)}", ONNX_DTYPES[value.type.dtype])
                self._inputs.append(value)
        return self._written[value]

    def _product(self, node: Node) -> onnx_ir.Value:
        """Gemm reads a transposed matrix in place."""
        is_matrix = len(node.output.type.shape) == 2 and node.output.type.dtype.is_floating_point
        flipped = [is_matrix and operand.op is Prim.PERMUTE for operand in node.args]
        operands = [self._read(x.node.args[0] if flip else x) for x, flip in zip(node.args, flipped, strict=True)]
        self._writer.origin = node.origin
        if is_matrix:
            return self._writer.op("Gemm", *operands, transA=int(flipped[0]), transB=int(flipped[1]))
        return self._writer.op("MatMul", *operands)


def _onnx_shape(shape: Shape) -> onnx_ir.Shape:
    return onnx_ir.Shape([size if isinstance(size, int) else str(size) for size in shape])
