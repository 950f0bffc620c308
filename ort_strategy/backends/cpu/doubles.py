"""The kernels for float64, which row programs do not compute in."""

from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ops import Builder, Tensor

aten = torch.ops.aten


@native(aten.exp.default)
def exp(g: Builder, x: Tensor) -> Any:
    return _call(g, "DoubleExp", x)


@native(aten._softmax.default)
def softmax(g: Builder, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return _call(g, "DoubleSoftmax", x) if _is_last(x, dim) else NotImplemented


@native(aten._softmax_backward_data.default)
def softmax_backward(g: Builder, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
    return _call(g, "DoubleSoftmaxGradient", grad, y) if _is_last(y, dim) else NotImplemented


def _is_last(x: Tensor, dim: int) -> bool:
    return x.rank > 0 and x.dim(dim) == x.rank - 1


def _call(g: Builder, kernel: str, *operands: Tensor) -> Any:
    if any(x.dtype != torch.float64 for x in operands):
        return NotImplemented
    return g.native(kernel, *operands, results=[(torch.float64, operands[0].shape)])[0]
