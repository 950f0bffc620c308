"""Half-precision images keep their channels last, which is how tensor cores take them.

Given eager's strides, cuDNN transposes every operand and every result.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ort_strategy.backends.cuda.symbolics import cuda
from ort_strategy.ir import HALF_DTYPES, Graph, Node, Prim, Size, TensorType, TorchKernel, Value, layout_of, values_in
from ort_strategy.ir.layout import channels_last
from ort_strategy.ops import Builder, KeptInTorch, Tensor
from ort_strategy.ops.batch_norm import channel_moments
from ort_strategy.passes.lowering import TUNED_IN_TORCH
from ort_strategy.passes.partition import Backward
from ort_strategy.passes.stored_images import save_channels_last

aten = torch.ops.aten

_ORDER = channels_last(4)


def save_images(forward: Graph, backward: Backward) -> None:
    def images_of(node: Node) -> list[Value]:
        if node.op is aten.convolution.default and _suits(node.args[1].type, node.args[-1]):
            return [*node.args[:2], node.output]
        is_pooling = node.op is aten.max_pool2d_with_indices.default and _is_half_image(node.output.type)
        return values_in(node.outputs) if is_pooling else []

    save_channels_last(forward, backward, images_of)


@cuda(aten.convolution.default)
def convolution(g: Builder, x: Tensor, filters: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    if not (g.backend.fuses and _suits(filters.type, settings[-1])):
        raise KeptInTorch(TUNED_IN_TORCH)
    (y,) = _call(g, aten.convolution.default, _stored(x), _stored(filters), None, *settings, like=[x.dtype])
    # torch adds the bias in a pass of its own, which here joins what follows.
    return y if bias is None else y.to(torch.float32) + bias.to(torch.float32).reshape([1, y.shape[1], 1, 1])


@cuda(aten.convolution_backward.default)
def convolution_backward(
    g: Builder, grad: Tensor, x: Tensor, filters: Tensor, bias_shape: Sequence[Size] | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    *settings, wanted = rest
    if not (g.backend.fuses and _suits(filters.type, settings[-1])):
        raise KeptInTorch(TUNED_IN_TORCH)
    grad = _stored(grad)
    arguments = (grad, _stored(x), _stored(filters), None, *settings, [*wanted[:2], False])
    like = [x.dtype if is_wanted else None for is_wanted in wanted[:2]]
    return *_call(g, aten.convolution_backward.default, *arguments, like=like), grad.to(torch.float32).sum([0, 2, 3])


@cuda(aten.max_pool2d_with_indices.default)
def max_pool(g: Builder, x: Tensor, *settings: Any) -> tuple[Tensor | None, ...]:
    _require_channels_last(x)
    return _call(g, aten.max_pool2d_with_indices.default, _stored(x), *settings, like=[x.dtype, torch.int64])


@cuda(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(g: Builder, grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    _require_channels_last(x)
    return _call(g, aten.max_pool2d_with_indices_backward.default, _stored(grad), _stored(x), *rest, like=[x.dtype])


@cuda(channel_moments)
def moments(g: Builder, x: Tensor, eps: float) -> Any:
    """In one pass. Measured from a channel's first element, the two terms cancel too little to matter to a half."""
    cast = layout_of(x).base.node
    if not (cast and cast.op is Prim.CAST and cast.args[0].dtype in HALF_DTYPES):
        return NotImplemented
    dims, first = [0, *range(2, x.rank)], x
    for dim in dims:
        first = first.narrow(dim, 0, 1)
    shifted = x - first
    mean = shifted.mean(dims)
    variance = ((shifted * shifted).mean(dims) - mean * mean).maximum(0)
    return mean + first, 1 / (variance + eps).sqrt(), variance


def _is_half_image(x: TensorType) -> bool:
    return x.dtype in HALF_DTYPES and len(x.shape) == len(_ORDER)


def _suits(filters: TensorType, groups: Size) -> bool:
    """cuDNN is slow with the channels last if there are groups of several."""
    return _is_half_image(filters) and (groups == 1 or filters.shape[1] == 1)


def _require_channels_last(x: Tensor) -> None:
    if not (x.g.backend.fuses and _is_half_image(x.type) and layout_of(x).has_channels_last):
        raise KeptInTorch(TUNED_IN_TORCH)


def _stored(x: Tensor) -> Tensor:
    """`x` with the very strides by which torch recognises that its channels are last."""
    physical = x.channels_last()
    layout = layout_of(physical)
    assert isinstance(layout.base, Tensor)
    return (layout.base.reshape(physical.shape) if layout.is_whole_base else physical.copy()).unpermute(_ORDER)


def _call(g: Builder, op: Any, *args: Any, like: Sequence[torch.dtype | None]) -> tuple[Any, ...]:
    """`like` has the dtype of each result that is wanted. If torch stores one otherwise, the session copies it."""
    types = [dtype and replace(x, dtype=dtype, order=_ORDER) for dtype, x in zip(like, g.results, strict=False)]
    node = Node(TorchKernel(op), args, {}, tuple(x and Tensor(x, g=g) for x in types), g.origin)
    g.graph.nodes.append(node)

    def viewed(y: Tensor) -> Tensor:
        results = [(y.dtype, [y.shape[dim] for dim in _ORDER])]
        return g.torch_kernel(aten.permute.default, y, list(_ORDER), results=results)[0].unpermute(_ORDER)

    return tuple(None if y is None else viewed(y) for y in node.outputs)
