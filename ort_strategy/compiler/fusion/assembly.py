"""Writes a kernel as a FusedRows node."""

from ort_strategy.compiler.fusion.translation import Kernel
from ort_strategy.ir import NATIVE_DOMAIN, Node, OnnxOp, Size, Value
from ort_strategy.symbolics.builder import Builder

FUSED_ROWS = OnnxOp("FusedRows", NATIVE_DOMAIN)


def add_kernel(g: Builder, kernel: Kernel) -> None:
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
