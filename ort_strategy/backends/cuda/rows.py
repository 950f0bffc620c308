"""Row kernels as Launch nodes."""

import functools
import operator
from collections.abc import Iterable

from ort_strategy.backends.cuda.program import program_of
from ort_strategy.backends.cuda.provider import DOMAIN
from ort_strategy.ir import Graph, Node, OnnxOp, Prim, Value, numel
from ort_strategy.ops import Builder
from ort_strategy.passes import fusion
from ort_strategy.passes.fusion.rows import is_fusible
from ort_strategy.passes.fusion.translation import Kernel

LAUNCH = OnnxOp("Launch", DOMAIN)

# Each part of a concatenation is a branch with its own copy of the code before it, so nested ones multiply.
_DEEPEST_CONCAT = 2
_LONGEST_UNROLLED = 8
_MOST_BATCHED_TENSORS = 16
_MOST_BATCHED_ELEMENTS = 2**24


def unroll_short_sums(g: Builder) -> None:
    """A sum of a few slices, such as the heads that share a key, is pointwise work that joins its neighbours."""

    def rule(node: Node) -> Value | None:
        if node.op is not Prim.SUM or len(node.kwargs["dims"]) > 1 or not is_fusible(node):
            return None
        x, (dim,) = node.args[0], node.kwargs["dims"]
        if (
            not isinstance(x.shape[dim], int)
            or x.shape[dim] > _LONGEST_UNROLLED
            or x.count(range(dim + 1, x.rank)) == 1
        ):
            return None
        return functools.reduce(operator.add, (x.narrow(dim, index, 1) for index in range(x.shape[dim])))

    g.rewrite(rule)


def fuse_rows(g: Builder) -> None:
    def add_kernel(kernel: Kernel) -> None:
        program, inputs = program_of(kernel)
        g.graph.nodes.append(Node(LAUNCH, tuple(inputs), {"program": program}, tuple(kernel.results), kernel.origin))

    fusion.fuse(g, add_kernel, _DEEPEST_CONCAT)


def batch_weight_kernels(graph: Graph) -> None:
    """Autocast casts each weight and bias apart. Such kernels wait for nothing, so neighbours share one launch."""
    batch: Node | None = None
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if not _only_maps_inputs(node):
            graph.nodes.append(node)
        elif batch is None or _is_too_large([batch, node]):
            graph.nodes.append(batch := node)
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
