"""The compiler's graphs: small, typed, picklable, and free of torch's tracing state."""

from ort_strategy.ir.graph import Graph, Node, Origin, Signature, Value, map_arguments, values_in
from ort_strategy.ir.layout import Layout, layout_of
from ort_strategy.ir.operators import NATIVE_DOMAIN, POINTWISE, REDUCTIONS, SOURCES, VIEWS, OnnxOp, Prim, TorchKernel
from ort_strategy.ir.types import (
    HALF_DTYPES,
    Shape,
    Size,
    TensorType,
    computing_dtype,
    contiguous_strides,
    numel,
    same_shape,
    same_size,
)

__all__ = [
    "HALF_DTYPES",
    "NATIVE_DOMAIN",
    "POINTWISE",
    "REDUCTIONS",
    "SOURCES",
    "VIEWS",
    "Graph",
    "Layout",
    "Node",
    "OnnxOp",
    "Origin",
    "Prim",
    "Shape",
    "Signature",
    "Size",
    "TensorType",
    "TorchKernel",
    "Value",
    "computing_dtype",
    "contiguous_strides",
    "layout_of",
    "map_arguments",
    "numel",
    "same_shape",
    "same_size",
    "values_in",
]
