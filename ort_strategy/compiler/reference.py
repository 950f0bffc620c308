"""Prepares the comparison of a graph with torch."""

import torch

from ort_strategy.ir import Graph, Value, values_in
from ort_strategy.ops import symbolic_for
from ort_strategy.ops.families import CONVOLUTIONS
from ort_strategy.runtime.comparison import Reference
from ort_strategy.runtime.plan import Plan

aten = torch.ops.aten

_TF32 = torch.float16  # It has the same ten bits of fraction.


def obstacle_to_comparison(graph: Graph) -> str | None:
    """A comparison runs the graph twice. ATen's draws and checks bear that; a collective or a log does not."""
    for node in graph.nodes:
        if node.ordered and (node.op is aten._print.default or getattr(node.op, "namespace", None) != "aten"):
            return f"it cannot be compared with torch without calling {node.op} twice"
    return None


def reference_for(graph: Graph, in_torch: Plan) -> Reference:
    compared = [position for position, x in enumerate(graph.outputs) if isinstance(x, Value) and _is_defined(x)]
    return Reference(in_torch, tuple(compared), _epsilon(graph))


def _is_defined(value: Value) -> bool:
    """torch's fused forward kernels also return padded statistics and workspaces, which hold arbitrary bytes."""
    node = value.node
    return node is None or node.origin.backward or value is node.outputs[0] or symbolic_for(node.op) is not None


def _epsilon(graph: Graph) -> float:
    dtypes = {value.type.dtype for node in graph.nodes for value in values_in(node.outputs)}
    # cuDNN may use TF32 even where products do not.
    may_use_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" or any(n.op in CONVOLUTIONS for n in graph.nodes)
    if may_use_tf32 and torch.float32 in dtypes:
        dtypes.add(_TF32)
    return max(torch.finfo(dtype).eps for dtype in {torch.float64, *dtypes} if dtype.is_floating_point)
