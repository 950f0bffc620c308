"""Writes lowered nodes as an ONNX graph."""

from collections.abc import Sequence

import onnx_ir

from ort_strategy.backends.aten.calls import TorchCall
from ort_strategy.backends.aten.records import TORCH_DTYPES, encode
from ort_strategy.backends.onnx.primitives import RULES
from ort_strategy.backends.onnx.writer import Writer, data_type
from ort_strategy.ir import (
    NATIVE_DOMAIN,
    SOURCES,
    VIEWS,
    Node,
    OnnxOp,
    Prim,
    Shape,
    Size,
    TorchKernel,
    Value,
    numel,
    values_in,
)
from ort_strategy.ir.graph import leaves
from ort_strategy.ir.operators import IR_VERSION, OPSET


class OnnxGraph:
    """Views and sources are written where they are needed. Other values that it has not written become inputs."""

    def __init__(self) -> None:
        self._writer = Writer()
        self.feeds = self._writer.feeds
        self.calls: list[TorchCall] = []
        self._written: dict[Value, onnx_ir.Value] = {}
        self.inputs: list[Value] = []

    def write(self, node: Node) -> None:
        if node.op is Prim.MATMUL:
            results = [self._product(node)]
        elif isinstance(node.op, TorchKernel):
            results = self._torch_kernel(node)
        else:
            inputs = [None if value is None else self._read(value) for value in node.args]
            self._writer.origin = node.origin
            if isinstance(node.op, OnnxOp):
                written = self._writer.node(node.op.name, inputs, node.kwargs, node.op.domain, len(node.outputs))
                results = list(written.outputs)
            else:
                results = [RULES[node.op](self._writer, node, *inputs)]
        for value, result in zip(values_in(node.outputs), results, strict=True):
            result.dtype = data_type(value.type.dtype)
            self._written[value] = result

    def finish(self, outputs: Sequence[Value], declare_shapes: bool) -> bytes:
        writer = self._writer
        results = [self._read(value) for value in outputs]
        for value in [*self.inputs, *outputs]:
            self._written[value].shape = _onnx_shape(value.type.shape) if declare_shapes else None
        graph = onnx_ir.Graph(
            [*(self._written[value] for value in self.inputs), *writer.feeds.values()],
            results,
            nodes=writer.nodes,
            initializers=writer.initializers,
            opset_imports={node.domain: 1 for node in writer.nodes} | {"": OPSET},
            name="ort_strategy",
        )
        model = onnx_ir.Model(graph, ir_version=IR_VERSION, producer_name="ort-strategy")
        return onnx_ir.to_proto(model).SerializeToString()

    def counts(self) -> tuple[Size, ...]:
        return tuple(dict.fromkeys(numel(value.type.shape) for value in self._written))

    def _read(self, value: Value) -> onnx_ir.Value:
        if value not in self._written:
            if value.node and (value.op in VIEWS or value.op in SOURCES):
                self.write(value.node)
            else:
                self._written[value] = onnx_ir.val(f"input_{len(self.inputs)}", data_type(value.type.dtype))
                self.inputs.append(value)
        return self._written[value]

    def _torch_kernel(self, node: Node) -> list[onnx_ir.Value]:
        """With the record that csrc/cpu/aten.cpp reads."""
        encoded = encode(node, len(self.calls), borrowed=True)
        self.calls.append(encoded.call)
        results = [(i, TORCH_DTYPES[x.type.dtype]) for i, x in enumerate(node.outputs) if isinstance(x, Value)]
        record = [*(TORCH_DTYPES[x.type.dtype] for x in encoded.inputs), *encoded.record, *leaves(results)]
        inputs = [self._writer.sizes(record), *map(self._read, encoded.inputs)]
        self._writer.origin = node.origin
        return list(self._writer.node("Aten", inputs, encoded.attributes, NATIVE_DOMAIN, len(results)).outputs)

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
