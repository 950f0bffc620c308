"""torch's dtypes in ONNX's terms."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.ir import OnnxOp
from ort_strategy.ir.operators import OPSET

ONNX_DTYPES = {
    torch.bool: 9,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.float16: 10,
    torch.bfloat16: 16,
    torch.float32: 1,
    torch.float64: 11,
}
"""Their numbers in `onnx.TensorProto.DataType`."""
_TORCH_DTYPES = {onnx_dtype: dtype for dtype, onnx_dtype in ONNX_DTYPES.items()}


def onnx_attribute(value: Any) -> Any:
    return ONNX_DTYPES[value] if isinstance(value, torch.dtype) else value


def infer_dtypes(
    op: OnnxOp, inputs: Sequence[torch.dtype | None], attributes: dict[str, Any], count: int
) -> list[torch.dtype | None]:
    """The dtypes of an operator's results, where ONNX can tell."""
    import onnx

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
