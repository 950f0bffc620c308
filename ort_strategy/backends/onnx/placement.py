"""Decides what ONNX Runtime can run, by asking it. No table of kernels has to follow its releases and providers."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from ort_strategy.backends.onnx.emission import OnnxEmitter
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import NATIVE_DOMAIN, SOURCES, Graph, Node, OnnxOp, Prim
from ort_strategy.runtime.session import Session

_refusals: dict[Hashable, str | None] = {}


def check_kernels(nodes: Iterable[Node], emitter: OnnxEmitter) -> None:
    """Raise `UnsupportedError` unless the emitter's provider has a kernel for every lowered node."""
    for node in filter(_needs_asking, nodes):
        question = (emitter, _signature(node))
        if question not in _refusals:
            _refusals[question] = emitter.provider.obstacle() or _ask(node, emitter)
        if refusal := _refusals[question]:
            raise UnsupportedError(refusal)


def _needs_asking(node: Node) -> bool:
    if isinstance(node.op, OnnxOp):
        return node.op.domain != NATIVE_DOMAIN
    return isinstance(node.op, Prim) and node.op not in SOURCES and node.op is not Prim.DROPOUT_MASK


def _signature(node: Node) -> Hashable:
    dtypes = [None if value is None else value.type.dtype for value in [*node.args, *node.outputs]]
    return node.op, repr(node.kwargs) if isinstance(node.op, OnnxOp) else None, *dtypes


def _ask(node: Node, emitter: OnnxEmitter) -> str | None:
    """Why a model of `node` alone does not load, if it does not."""
    alone = Graph.extract(dict.fromkeys(node.inputs), [node], node.outputs)
    model, _ = replace(emitter, declares_shapes=False).emit(alone.nodes, alone.outputs)
    try:
        Session(replace(model.prepared, threads=1), emitter.provider)
    except UnsupportedError as error:
        if "NOT_IMPLEMENTED" not in str(error):
            return str(error)
        dtypes = dict.fromkeys(str(value.type.dtype) for value in node.inputs)
        return f"ONNX Runtime has no kernel for {node.op} on {', '.join(dtypes)}"
    return None
