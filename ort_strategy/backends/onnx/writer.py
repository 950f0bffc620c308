"""Collects the nodes, constants and feeds of one ONNX graph."""

from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir
import sympy
import torch

from ort_strategy.backends.onnx.model import Feed
from ort_strategy.ir import Origin, Size
from ort_strategy.ir.graph import exact, leaves
from ort_strategy.ops.onnx_types import ONNX_DTYPES, onnx_attribute


def data_type(dtype: torch.dtype) -> onnx_ir.DataType:
    return onnx_ir.DataType(ONNX_DTYPES[dtype])


def _attribute(name: str, value: Any) -> Any:
    """`onnx_ir` would try a list of integers against each of its protocols first, which is slow."""
    are_integers = isinstance(value, list | tuple) and all(type(x) is int for x in value)
    return onnx_ir.AttrInt64s(name, value) if are_integers else value


class Writer:
    def __init__(self) -> None:
        self.origin = Origin()
        self.nodes: list[onnx_ir.Node] = []
        self.initializers: list[onnx_ir.Value] = []
        self.feeds: dict[Feed, onnx_ir.Value] = {}
        self._literals: dict[Hashable, onnx_ir.Value] = {}

    def op(self, name: str, *inputs: onnx_ir.Value | None, domain: str = "", **attributes: Any) -> onnx_ir.Value:
        return self.node(name, inputs, attributes, domain, 1).outputs[0]

    def node(
        self, name: str, inputs: Sequence[onnx_ir.Value | None], attributes: dict[str, Any], domain: str, results: int
    ) -> onnx_ir.Node:
        label = "/".join(filter(None, [self.origin.module, f"{name}_{len(self.nodes)}"]))
        outputs = [onnx_ir.Value(name=f"{label}:{position}") for position in range(results)]
        attributes = {key: _attribute(key, onnx_attribute(value)) for key, value in attributes.items()}
        node = onnx_ir.node(name, inputs, attributes, domain=domain, outputs=outputs, name=label)
        node.doc_string = f"{self.origin.op} {self.origin.source}".strip()
        self.nodes.append(node)
        return node

    def cast(self, x: onnx_ir.Value, dtype: torch.dtype) -> onnx_ir.Value:
        return self.op("Cast", x, to=dtype)

    def sizes(self, sizes: Sequence[Size]) -> onnx_ir.Value:
        return self.literal(tuple(sizes), torch.int64)

    def literal(self, content: Any, dtype: torch.dtype) -> onnx_ir.Value:
        """A number or a tuple of numbers: a constant if it is known now, and otherwise fed on each call."""
        key = exact(content), dtype
        if key not in self._literals:
            if any(isinstance(leaf, sympy.Basic) for leaf in leaves(content)):
                shape = (len(content),) if isinstance(content, tuple) else ()
                value = onnx_ir.val(f"sizes_{len(self.feeds)}", data_type(dtype), shape)
                value.doc_string = str(content)
                self.feeds[Feed(content, dtype)] = value
            else:
                widest = torch.float64 if isinstance(content, float) else torch.int64
                value = self.constant(torch.tensor(content, dtype=widest, device="cpu").to(dtype))
            self._literals[key] = value
        return self._literals[key]

    def constant(self, tensor: torch.Tensor) -> onnx_ir.Value:
        name = f"constant_{len(self.initializers)}"
        content = onnx_ir.tensor(tensor.detach().cpu().contiguous(), name=name)
        self.initializers.append(onnx_ir.val(name, content.dtype, tuple(tensor.shape), const_value=content))
        return self.initializers[-1]
