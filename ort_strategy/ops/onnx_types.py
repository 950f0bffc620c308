"""torch's dtypes in ONNX's terms."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx_ir import DataType

from ort_strategy.ir import OnnxOp
from ort_strategy.ir.operators import OPSET

ONNX_DTYPES = {
    torch.bool: DataType.BOOL,
    torch.uint8: DataType.UINT8,
    torch.int8: DataType.INT8,
    torch.int16: DataType.INT16,
    torch.int32: DataType.INT32,
    torch.int64: DataType.INT64,
    torch.float16: DataType.FLOAT16,
    torch.bfloat16: DataType.BFLOAT16,
    torch.float32: DataType.FLOAT,
    torch.float64: DataType.DOUBLE,
}
_TORCH_DTYPES = {int(onnx_dtype): dtype for dtype, onnx_dtype in ONNX_DTYPES.items()}


def onnx_attribute(value: Any) -> Any:
    return int(ONNX_DTYPES[value]) if isinstance(value, torch.dtype) else value


def infer_dtypes(
    op: OnnxOp, inputs: Sequence[torch.dtype | None], attributes: dict[str, Any], count: int
) -> list[torch.dtype | None]:
    """The dtypes of an operator's results, where ONNX can tell."""
    if op.domain or not onnx.defs.has(op.name, OPSET):
        return [None] * count
    names = [f"input{position}" if dtype else "" for position, dtype in enumerate(inputs)]
    results = [f"result{position}" for position in range(count)]
    node = onnx.helper.make_node(op.name, names, results, **{k: onnx_attribute(v) for k, v in attributes.items()})
    types = {
        name: onnx.helper.make_tensor_type_proto(ONNX_DTYPES[dtype], None)
        for name, dtype in zip(names, inputs, strict=True)
        if dtype
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op.name, OPSET), node, types)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        # Placement asks ONNX Runtime about the node next, and reports its refusal.
        return [None] * count
    return [_TORCH_DTYPES.get(inferred[name].tensor_type.elem_type) if name in inferred else None for name in results]
