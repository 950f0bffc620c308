"""Writes lowered nodes as an ONNX graph for the package's provider."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper

from ort_strategy.backends.aten.calls import TorchCall
from ort_strategy.backends.aten.records import TORCH_DTYPES, encode, exchange
from ort_strategy.backends.cuda.model import TABLE
from ort_strategy.backends.cuda.program import RowProgram
from ort_strategy.backends.cuda.provider import DOMAIN
from ort_strategy.backends.cuda.rows import LAUNCH
from ort_strategy.ir import Node, Origin, Prim, Size, TorchKernel, Value, numel
from ort_strategy.ir.operators import IR_VERSION, OPSET
from ort_strategy.ops.onnx_types import ONNX_DTYPES

aten = torch.ops.aten

_AS_IT_IS = (-1, 0)


class ProviderGraph:
    def __init__(self, used: set[Value]) -> None:
        self._used = used
        self._names: dict[Value, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self.records: dict[RowProgram | tuple[Size, ...], int] = {}
        self.calls: list[TorchCall] = []

    def exchange(self, name: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        results = [number for position in range(len(outputs)) for number in (position, *_AS_IT_IS)]
        record = (*_AS_IT_IS * len(inputs), *exchange(len(inputs)), len(outputs), *results)
        self._add(name, inputs, outputs, record, Origin())

    def write(self, node: Node) -> None:
        if node.op == LAUNCH:
            self._add("Launch", node.args, node.outputs, node.kwargs["program"], node.origin)
            return
        call = encode(node, len(self.calls))
        self.calls.append(call.call)
        # ONNX Runtime would hold a value that nothing reads until the session ends.
        outputs = {i: x for i, x in enumerate(node.outputs) if isinstance(x, Value) and x in self._used}
        is_kernel = isinstance(node.op, TorchKernel)
        record = (
            *(number for x in call.inputs for number in _packing(x, x in call.viewed)),
            *call.record,
            len(outputs),
            *(
                number
                for position, x in outputs.items()
                for number in (position, *_packing(x, is_kernel and not x.type.order))
            ),
        )
        self._add("Aten", call.inputs, list(outputs.values()), record, node.origin, **call.attributes)

    def finish(self) -> bytes:
        """A session must have an output, so it hands the table back."""
        table = helper.make_tensor_value_info(TABLE, onnx.TensorProto.INT64, ["numbers"])
        # A value has no shape here, because to ONNX Runtime it is only a reference.
        values = [
            helper.make_tensor_value_info(
                name, ONNX_DTYPES.get(x.type.dtype, onnx.TensorProto.UINT8), None, str(x.type)
            )
            for x, name in self._names.items()
        ]
        graph = helper.make_graph(self._nodes, "ort_strategy", [table], [table], value_info=values)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ort-strategy")
        return bytes(model.SerializeToString())

    def _add(
        self, op: str, inputs: Sequence[Value], outputs: Sequence[Value], record: Any, origin: Origin, **attributes: Any
    ) -> None:
        reads = [TABLE, *map(self._read, inputs)]
        label = "/".join(filter(None, [origin.module, f"{op}_{len(self._nodes)}"]))
        writes = [self._names.setdefault(x, f"{label}:{position}") for position, x in enumerate(outputs)]
        number = self.records.setdefault(record, len(self.records))
        description = f"{origin.op} {origin.source}".strip()
        self._nodes.append(helper.make_node(op, reads, writes, label, description, DOMAIN, record=number, **attributes))

    def _read(self, value: Value) -> str:
        if value not in self._names:
            self.write(_as_call(value))
        return self._names[value]


def _packing(value: Value, is_needed: bool) -> tuple[Size, Size]:
    return (TORCH_DTYPES[value.type.dtype], numel(value.type.shape)) if is_needed else _AS_IT_IS


def _as_call(source: Value) -> Node:
    """The torch operator that makes a scalar or a constant."""
    assert source.node is not None
    content, like = source.node.kwargs["value"], {"dtype": source.type.dtype, "device": source.type.device}
    if source.op is Prim.SCALAR:
        call = Node(aten.scalar_tensor.default, (content,), like, (), source.node.origin)
    else:
        call = Node(aten.alias.default, (content.detach().to(**like),), {}, (), source.node.origin)
    call.outputs = (source,)  # Given later, so that the value stays a source.
    return call
