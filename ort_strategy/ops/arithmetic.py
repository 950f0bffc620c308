"""Pointwise arithmetic."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Operand, Scalar, Tensor

aten = torch.ops.aten

F = TypeVar("F", bound=Callable[..., Any])


def promoting(*ops: Any, operands: int = 1, check: Callable[..., None] | None = None) -> Callable[[F], F]:
    """Like `built_in`, but the first `operands` arguments arrive as tensors of the result's dtype.

    `check` sees the arguments before that, and may refuse them.
    """

    def decorate(symbolic: F) -> F:
        @built_in(*ops)
        @functools.wraps(symbolic)
        def promoted(g: Builder, *args: Any, **kwargs: Any) -> Any:
            if check:
                check(g, *args, **kwargs)
            return symbolic(g, *(g.tensor(x, g.result.dtype) for x in args[:operands]), *args[operands:], **kwargs)

        return symbolic

    return decorate


@promoting(aten.neg.default)
def neg(g: Builder, x: Tensor) -> Tensor:
    return -x


@promoting(aten.abs.default)
def abs_(g: Builder, x: Tensor) -> Tensor:
    return x.abs()


@promoting(aten.add.Tensor, aten.add.Scalar, operands=2)
def add(g: Builder, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    y = y if alpha == 1 else mul(g, y, g.scalar(alpha, y.dtype))
    return x | y if x.dtype == torch.bool else x + y


@promoting(aten.sub.Tensor, aten.sub.Scalar, operands=2)
def sub(g: Builder, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    return x - (y if alpha == 1 else y * alpha)


@promoting(aten.rsub.Tensor, aten.rsub.Scalar, operands=2)
def rsub(g: Builder, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    return sub(g, y, x, alpha)


@promoting(aten.mul.Tensor, aten.mul.Scalar, operands=2)
def mul(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == torch.bool else x * y


@promoting(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor, aten.true_divide.Scalar, operands=2)
def div(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x / y


@promoting(aten.addcmul.default, operands=3)
def addcmul(g: Builder, x: Tensor, first: Tensor, second: Tensor, *, value: Scalar) -> Tensor:
    return x + value * first * second


@promoting(aten.lerp.Tensor, aten.lerp.Scalar, operands=3)
def lerp(g: Builder, start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    # From the nearer end, so that weights of 0 and 1 are exact.
    return g.where(weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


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
    if not x.dtype.is_floating_point:
        return _integer_power(g, x, exponent)
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](x)
    return x ** g.tensor(exponent, x.dtype)


def _integer_power(g: Builder, x: Tensor, exponent: Operand) -> Tensor:
    if not isinstance(exponent, int) or exponent < 0:
        raise UnsupportedError("ONNX Runtime computes integer powers in floating point")
    if exponent <= 1:
        return x if exponent else g.full(x.shape, 1, x.dtype)
    even = _integer_power(g, x * x, exponent // 2)
    return even * x if exponent % 2 else even


@promoting(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor, operands=2)
def maximum(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype == torch.bool else x.maximum(y)


@promoting(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor, operands=2)
def minimum(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == torch.bool else x.minimum(y)


@promoting(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(g: Builder, x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    x = x if low is None else maximum(g, x, g.tensor(low, x.dtype))
    return x if high is None else minimum(g, x, g.tensor(high, x.dtype))
