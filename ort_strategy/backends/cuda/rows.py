"""Row kernels as Launch nodes."""

from collections.abc import Iterable

from ort_strategy.backends.cuda.program import program_of
from ort_strategy.backends.cuda.provider import DOMAIN
from ort_strategy.ir import Node, OnnxOp, numel
from ort_strategy.ops import Builder
from ort_strategy.passes import fusion
from ort_strategy.passes.fusion.translation import Kernel

LAUNCH = OnnxOp("Launch", DOMAIN)

# Each part of a concatenation is a branch with its own copy of the code before it, so nested ones multiply.
_DEEPEST_CONCAT = 2
_MOST_BATCHED_TENSORS = 16
_MOST_BATCHED_ELEMENTS = 2**24


def fuse_rows(g: Builder) -> None:
    def add_kernel(kernel: Kernel) -> None:
        program, inputs = program_of(kernel)
        g.graph.nodes.append(Node(LAUNCH, tuple(inputs), {"program": program}, tuple(kernel.results), kernel.origin))

    fusion.fuse(g, add_kernel, _DEEPEST_CONCAT)


def batch_weight_kernels(g: Builder) -> None:
    """Autocast casts each weight and bias apart. Such kernels wait for nothing, so neighbours share one launch."""
    batch: Node | None = None
    nodes, g.graph.nodes = g.graph.nodes, []
    for node in nodes:
        if not _only_maps_inputs(node):
            g.graph.nodes.append(node)
        elif batch is None or _is_too_large([batch, node]):
            g.graph.nodes.append(batch := node)
        else:
            batch.args, batch.outputs = batch.args + node.args, batch.outputs + node.outputs
            batch.kwargs = {"program": batch.kwargs["program"].beside(node.kwargs["program"])}
            for value in node.outputs:
                value.node = batch


def _only_maps_inputs(node: Node) -> bool:
    if node.op != LAUNCH or any(x.node for x in node.args):
        return False
    program = node.kwargs["program"]
    return program.rows == 1 and all(x.name == "store" and isinstance(x.width, int) for x in program.sinks)


def _is_too_large(nodes: Iterable[Node]) -> bool:
    counts = [numel(x.type.shape) for node in nodes for x in node.outputs]
    return len(counts) > _MOST_BATCHED_TENSORS or sum(counts) > _MOST_BATCHED_ELEMENTS
