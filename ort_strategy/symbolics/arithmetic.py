"""Pointwise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import built_in
from ort_strategy.symbolics.tensor import Operand, Scalar, Tensor

aten = torch.ops.aten

F = TypeVar("F", bound=Callable[..., Any])


def promoting(*ops: Any, operands: int = 1) -> Callable[[F], F]:
    """Like `built_in`, but the first `operands` arguments arrive as tensors of the result's dtype."""

    def decorate(symbolic: F) -> F:
        @built_in(*ops)
        @functools.wraps(symbolic)
        def promoted(g: Builder, *args: Any, **kwargs: Any) -> Any:
            return symbolic(g, *(g.tensor(x, g.result.dtype) for x in args[:operands]), *args[operands:], **kwargs)

        return symbolic

    return decorate


def in_common_dtype(g: Builder, x: Operand, y: Operand) -> tuple[Tensor, Tensor]:
    """The operands of a comparison, promoted as torch promotes them."""

    def example(operand: Operand) -> Any:
        if isinstance(operand, Tensor):
            return torch.empty([0] * min(operand.rank, 1), dtype=operand.dtype, device="meta")
        return operand if isinstance(operand, int | float) else 0 if operand.is_integer else 0.0

    dtype = torch.result_type(example(x), example(y))
    dtype = torch.int32 if dtype == torch.bool else dtype
    return g.tensor(x, dtype), g.tensor(y, dtype)


_UNARY: dict[Any, Callable[[Tensor], Tensor]] = {
    aten.neg.default: lambda x: -x,
    aten.abs: Tensor.abs,
    aten.exp.default: Tensor.exp,
    aten.expm1.default: Tensor.expm1,
    aten.log.default: Tensor.log,
    aten.log1p.default: Tensor.log1p,
    aten.sqrt.default: Tensor.sqrt,
    aten.rsqrt: lambda x: 1 / x.sqrt(),
    aten.reciprocal: lambda x: 1 / x,
    aten.sin.default: Tensor.sin,
    aten.cos.default: Tensor.cos,
    aten.erf.default: Tensor.erf,
    aten.tanh.default: Tensor.tanh,
    aten.sigmoid: Tensor.sigmoid,
}
for _op, _function in _UNARY.items():
    promoting(_op)(lambda g, x, function=_function: function(x))

_COMPARISONS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    aten.eq: Tensor.eq,
    aten.ne: lambda x, y: ~x.eq(y),
    aten.lt: lambda x, y: x < y,
    aten.le: lambda x, y: x <= y,
    aten.gt: lambda x, y: x > y,
    aten.ge: lambda x, y: x >= y,
}
for _op, _comparison in _COMPARISONS.items():
    built_in(_op.Tensor, _op.Scalar)(lambda g, x, y, compare=_comparison: compare(*in_common_dtype(g, x, y)))


@promoting(aten.add.Tensor, aten.add.Scalar, operands=2)
def add(g: Builder, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    y = y if alpha == 1 else mul(g, y, g.scalar(alpha, y.dtype))
    return x | y if x.dtype == torch.bool else x + y


@promoting(aten.sub.Tensor, aten.sub.Scalar, operands=2)
def sub(g: Builder, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    return x - (y if alpha == 1 else y * alpha)


@promoting(aten.mul.Tensor, aten.mul.Scalar, operands=2)
def mul(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == torch.bool else x * y


@promoting(aten.div.Tensor, aten.div.Scalar, operands=2)
def div(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x / y


_POWERS: dict[Any, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: Tensor.sqrt,
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@promoting(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def pow_(g: Builder, x: Tensor, exponent: Operand) -> Tensor:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](x)
    if not x.dtype.is_floating_point:
        raise UnsupportedError("ONNX Runtime computes integer powers in floating point")
    return x ** g.tensor(exponent, x.dtype)


@promoting(aten.maximum, operands=2)
def maximum(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype == torch.bool else x.maximum(y)


@promoting(aten.minimum, operands=2)
def minimum(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == torch.bool else x.minimum(y)


@promoting(aten.clamp)
def clamp(g: Builder, x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    x = x if low is None else x.maximum(g.tensor(low, x.dtype))
    return x if high is None else x.minimum(g.tensor(high, x.dtype))


@built_in(aten.where.self)
def where(g: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return g.where(condition.to(torch.bool), x.to(g.result.dtype), y.to(g.result.dtype))


@built_in(aten.isnan)
def isnan(g: Builder, x: Tensor) -> Tensor:
    return x.isnan() if x.dtype.is_floating_point else g.full(x.shape, False, torch.bool)


@built_in(aten.logical_not)
def logical_not(g: Builder, x: Tensor) -> Tensor:
    return ~x.to(torch.bool)


@promoting(aten.bitwise_not)
def bitwise_not(g: Builder, x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else g.op("BitwiseNot", x, shape=x.shape)


@promoting(aten.logical_and, aten.bitwise_and, operands=2)
def and_(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == torch.bool else g.op("BitwiseAnd", x, y, shape=g.result.shape)


@promoting(aten.logical_or, aten.bitwise_or, operands=2)
def or_(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype == torch.bool else g.op("BitwiseOr", x, y, shape=g.result.shape)
