"""Decides what ONNX Runtime can run, by asking it. No table of kernels has to follow its releases and providers."""

from collections.abc import Hashable, Iterable

from ort_strategy.compiler.emission import emit
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import NATIVE_DOMAIN, SOURCES, Graph, Node, OnnxOp, Prim, values_in
from ort_strategy.runtime.providers import CUDA
from ort_strategy.runtime.session import Session
from ort_strategy.runtime.target import Target
from ort_strategy.symbolics import KeptInTorch
from ort_strategy.symbolics.onnx_types import ONNX_DTYPES

# Given an index out of range, these read zeros or stray memory on CUDA, where torch reports an error.
_UNCHECKED_ON_CUDA = set(map(OnnxOp, ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"]))

_refusals: dict[Hashable, str | None] = {}


def check_tensors(node: Node, target: Target) -> None:
    """Raise `UnsupportedError` unless ONNX Runtime can hold every tensor of an ATen node."""
    for value in [*node.inputs, *values_in(node.outputs)]:
        if value.type.dtype not in ONNX_DTYPES:
            raise UnsupportedError(f"ONNX Runtime has no {value.type.dtype}")
        if value.type.device != target.device:
            raise UnsupportedError(f"it uses a tensor on {value.type.device}, and the graph runs on {target.device}")


def check_kernels(nodes: Iterable[Node], target: Target) -> None:
    """Raise `UnsupportedError` unless ONNX Runtime has a kernel for every lowered node."""
    for node in filter(_needs_asking, nodes):
        if target.provider == CUDA and node.op in _UNCHECKED_ON_CUDA:
            raise KeptInTorch("ONNX Runtime does not check its indices on CUDA")
        question = (target, _signature(node))
        if question not in _refusals:
            _refusals[question] = _ask(node, target)
        if refusal := _refusals[question]:
            raise UnsupportedError(refusal)


def _needs_asking(node: Node) -> bool:
    if isinstance(node.op, OnnxOp):
        return node.op.domain != NATIVE_DOMAIN
    return isinstance(node.op, Prim) and node.op not in SOURCES and node.op is not Prim.DROPOUT_MASK


def _signature(node: Node) -> Hashable:
    dtypes = [None if value is None else value.type.dtype for value in [*node.args, *node.outputs]]
    return node.op, repr(node.kwargs) if isinstance(node.op, OnnxOp) else None, *dtypes


def _ask(node: Node, target: Target) -> str | None:
    """Why a model of `node` alone does not load, if it does not."""
    alone = Graph.extract(dict.fromkeys(node.inputs), [node], node.outputs)
    try:
        Session(emit(alone.nodes, alone.outputs, target, declare_shapes=False).serialised, target, threads=1)
    except UnsupportedError as error:
        if "NOT_IMPLEMENTED" not in str(error):
            return str(error)
        dtypes = dict.fromkeys(str(value.type.dtype) for value in node.inputs)
        return f"ONNX Runtime has no kernel for {node.op} on {', '.join(dtypes)}"
    return None
