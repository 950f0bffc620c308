"""Roots, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ort_strategy.ops.arithmetic import promoting
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.rounding import sign
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten


def _onnx(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.g.op(name, x, shape=x.shape)


_FUNCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {
    aten.reciprocal: lambda x: 1 / x,
    aten.sqrt: Tensor.sqrt,
    aten.rsqrt: lambda x: 1 / x.sqrt(),
    aten.exp: Tensor.exp,
    aten.exp2: lambda x: 2**x,
    aten.expm1: Tensor.expm1,
    aten.log: Tensor.log,
    aten.log1p: Tensor.log1p,
    aten.log2: lambda x: _logarithm(x, 2),
    aten.log10: lambda x: _logarithm(x, 10),
    aten.erf: Tensor.erf,
    aten.sigmoid: Tensor.sigmoid,
    aten.sin: Tensor.sin,
    aten.cos: Tensor.cos,
    aten.tan: _onnx("Tan"),
    aten.asin: _onnx("Asin"),
    aten.acos: _onnx("Acos"),
    aten.atan: _onnx("Atan"),
    aten.sinh: _onnx("Sinh"),
    aten.cosh: _onnx("Cosh"),
    aten.tanh: Tensor.tanh,
    aten.asinh: _onnx("Asinh"),
    aten.acosh: _onnx("Acosh"),
    aten.atanh: _onnx("Atanh"),
}
for _op, _function in _FUNCTIONS.items():
    promoting(_op.default)(lambda g, x, function=_function: function(x))


def _logarithm(x: Tensor, base: int) -> Tensor:
    """In float64, so that a power of the base gives a whole number, which code often goes on to truncate."""
    return x.to(torch.float64).log() / math.log(base)


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@promoting(aten.atan2.default, operands=2)
def atan2(g: Builder, y: Tensor, x: Tensor) -> Tensor:
    # Equal magnitudes include 0 / 0 and inf / inf, which have an angle but no quotient.
    slope = g.where(x.abs().eq(y.abs()), g.where(y.eq(0), y, sign(g, y)), y / x.abs())
    angle = g.op("Atan", slope, shape=slope.shape)
    half_turn = g.where(_has_sign_bit(y), -math.pi, g.scalar(math.pi, y.dtype))
    return g.where(_has_sign_bit(x), half_turn - angle, angle)
