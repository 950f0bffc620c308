"""The gradient of `nn.Embedding(sparse=True)`. Tracing cannot follow a sparse tensor, so it sees a dense stand-in."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ort_strategy.ir import Graph, values_in
from ort_strategy.ops.backend import Backend
from ort_strategy.options import Options
from ort_strategy.torch_compat.operators import register_fake

aten = torch.ops.aten

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define("sparse_gradient(Tensor grad, Tensor indices, SymInt rows, SymInt padding_idx, bool scaled) -> Tensor")
_library.impl("sparse_gradient", lambda *args: aten.embedding_sparse_backward(*args), "CompositeExplicitAutograd")

_SPARSE_GRADIENT = torch.ops.ort_strategy.sparse_gradient.default
register_fake(_SPARSE_GRADIENT, _library)(lambda grad, indices, rows, *_: grad.new_empty(rows, grad.shape[-1]))


def embedding_backward(
    options: Options,
    backend: Backend,
    original: Callable[..., Tensor],
    grad: Tensor,
    indices: Tensor,
    rows: int,
    padding_idx: int,
    scaled: bool,
    sparse: bool,
) -> Tensor:
    arguments = grad, indices, rows, padding_idx, scaled
    return _SPARSE_GRADIENT(*arguments) if sparse else original(*arguments, sparse)


def mark_sparse_values(graph: Graph) -> None:
    """Give the stand-ins and what follows from them their true layout, which leaves them to torch."""
    for node in graph.nodes:
        are_strided = [value.type.strided for value in node.inputs]
        if node.op is aten.add.Tensor and are_strided in ([True, False], [False, True]):
            # Where a sparse and a dense gradient meet, the sum is dense, and torch wants the dense one first.
            if node.kwargs["alpha"] == 1:
                node.args = tuple(sorted(node.args, key=lambda value: not value.type.strided))
        elif node.op is _SPARSE_GRADIENT or (node.origin.backward and not all(are_strided)):
            for value in values_in(node.outputs):
                value.type = replace(value.type, strided=False)
