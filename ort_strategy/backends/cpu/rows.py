"""Row kernels as FusedRows nodes, whose programs csrc/cpu/rows interprets."""

import torch

from ort_strategy.backends.cpu.combination import combine
from ort_strategy.ir import HALF_DTYPES, NATIVE_DOMAIN, Node, OnnxOp, Prim, Size, Value
from ort_strategy.ops.builder import Builder
from ort_strategy.passes import fusion
from ort_strategy.passes.fusion.translation import Kernel

FUSED_ROWS = OnnxOp("FusedRows", NATIVE_DOMAIN)


def store_halves(g: Builder) -> None:
    """A rounded value becomes a half that is widened again. If it passes through memory, it does so as the half."""

    def rule(node: Node) -> Value | None:
        if node.op is Prim.ROUND:
            return node.args[0].to(node.kwargs["to"]).to(torch.float32)
        is_narrowing = node.op is Prim.CAST and node.output.type.dtype in HALF_DTYPES
        return node.args[0].to(node.output.type.dtype) if is_narrowing else None  # So that the two share one.

    if any(node.op is Prim.ROUND for node in g.graph.nodes):
        g.rewrite(rule)


def fuse_rows(g: Builder) -> None:
    fusion.fuse(g, lambda kernel: _add_kernel(g, combine(kernel)))


def _add_kernel(g: Builder, kernel: Kernel) -> None:
    """Append the node that makes the kernel's results from now on."""
    line_of = {term: line for line, term in enumerate(kernel.terms)}
    sizes: dict[Size, int] = {kernel.rows: 0}
    constants: list[float] = []
    tensors: list[Value] = []
    lines = []
    for term in kernel.terms:
        words = [term.name, *(f"%{line_of[operand]}" for operand in term.operands)]
        if term.constant is not None:
            words.append(str(len(constants)))
            constants.append(term.constant)
        words += [str(sizes.setdefault(size, len(sizes))) for size in term.sizes]
        lines.append(" ".join(words))
        if term.tensor is not None:
            tensors.append(term.tensor)
        if term.layout:
            tensors.append(g.sizes(term.layout))
    attributes = {"program": "\n".join(lines), **({"constants": constants} if constants else {})}
    inputs = (g.sizes(list(sizes)), *tensors)
    g.graph.nodes.append(Node(FUSED_ROWS, inputs, attributes, tuple(kernel.results), kernel.origin))
