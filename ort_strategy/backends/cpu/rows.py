"""Row kernels as FusedRows nodes, whose programs csrc/cpu/rows interprets."""

from ort_strategy.backends.cpu.combination import combine
from ort_strategy.ir import NATIVE_DOMAIN, Node, OnnxOp, Size, Value
from ort_strategy.ops.builder import Builder
from ort_strategy.passes import fusion
from ort_strategy.passes.fusion.translation import Kernel

FUSED_ROWS = OnnxOp("FusedRows", NATIVE_DOMAIN)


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
