"""Gives torch the primitives that no kernel took, and that need no ONNX operator."""

import torch

from ort_strategy.ir import Node, Prim, Value
from ort_strategy.ops import Builder
from ort_strategy.passes.fusion.rows import is_fusible

aten = torch.ops.aten

IN_TORCH = {Prim.COPY, Prim.CONCAT, Prim.MATMUL}


def use_torch_kernels(g: Builder) -> None:
    def rule(node: Node) -> Value | None:
        if node.op not in IN_TORCH or (g.backend.fuses and is_fusible(node)):
            return None
        results = [(node.output.type.dtype, node.output.type.shape)]
        if node.op is Prim.COPY:
            return g.torch_kernel(
                aten.clone.default, *node.args, results=results, memory_format=torch.contiguous_format
            )[0]
        if node.op is Prim.CONCAT:
            return g.torch_kernel(aten.cat.default, list(node.args), node.kwargs["dim"], results=results)[0]
        return g.torch_kernel(aten.matmul.default, *node.args, results=results)[0]

    g.rewrite(rule)
