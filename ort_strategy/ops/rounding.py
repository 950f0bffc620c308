"""Rounding, and division that rounds."""

import functools
from typing import Any

import torch

from ort_strategy.ir import HALF_DTYPES
from ort_strategy.ops.arithmetic import promoting
from ort_strategy.ops.builder import Builder, broadcast_shapes
from ort_strategy.ops.checks import failing_if
from ort_strategy.ops.logic import common_dtype
from ort_strategy.ops.registry import KeptInTorch, built_in
from ort_strategy.ops.tensor import Operand, Tensor

aten = torch.ops.aten


@built_in(aten.sign.default, aten.sgn.default)
def sign(g: Builder, x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@built_in(aten.floor.default)
def floor(g: Builder, x: Tensor) -> Tensor:
    return x.floor() if x.dtype.is_floating_point else x


@built_in(aten.ceil.default)
def ceil(g: Builder, x: Tensor) -> Tensor:
    return -(-x).floor() if x.dtype.is_floating_point else x


@built_in(aten.trunc.default)
def trunc(g: Builder, x: Tensor) -> Tensor:
    return g.where(x < 0, ceil(g, x), x.floor()) if x.dtype.is_floating_point else x


@built_in(aten.round.default)
def round_(g: Builder, x: Tensor) -> Tensor:
    return g.op("Round", x, shape=x.shape) if x.dtype.is_floating_point else x


@built_in(aten.round.decimals)
def round_to_decimals(g: Builder, x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return round_(g, x * scale) / scale if decimals >= 0 else round_(g, x / scale) * scale


def _refuse_halves(g: Builder, x: Operand, y: Operand, **mode: Any) -> None:
    """Which of them eager rounds on the way depends even on their strides."""
    if common_dtype(g, x, y) in HALF_DTYPES and mode != {"rounding_mode": None}:
        raise KeptInTorch("in half precision, a whole step of its result turns on how torch rounds")


_rounding_division = functools.partial(promoting, operands=2, check=_refuse_halves)


def _integer_quotient(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Rounded towards zero. The processor traps on `x / 0` and on `INT_MIN / -1`, so `Div` sees neither."""
    is_negation = y.eq(-1) & (y < 0)
    divisor = failing_if(g, y.eq(0), g.where(is_negation, 1, y))
    return g.op("Div", x, divisor, shape=broadcast_shapes(x.shape, y.shape)) * g.where(is_negation, y, 1)


@_rounding_division(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_floating_point:
        return g.op("Mod", x, y, fmod=1, shape=broadcast_shapes(x.shape, y.shape))
    return x - _integer_quotient(g, x, y) * y


def _rounded_up(rest: Tensor, y: Tensor) -> Tensor:
    """Whether a division towards zero, which left `rest`, gave more than its floor."""
    return ~rest.eq(0) & ~(rest < 0).eq(y < 0)


@_rounding_division(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    rest = fmod(g, x, y)
    return g.where(_rounded_up(rest, y), rest + y, rest)


@_rounding_division(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    rest = fmod(g, x, y)
    excess = _rounded_up(rest, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return _integer_quotient(g, x, y) - excess
    # The floor of the rounded quotient would make 1 // 0.1 ten, where Python and torch say nine.
    return g.where(y.eq(0), x / y, round_(g, (x - rest) / y - excess))


@_rounding_division(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(g: Builder, x: Tensor, y: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return trunc(g, x / y) if x.dtype.is_floating_point else _integer_quotient(g, x, y)
    return floor_divide(g, x, y) if rounding_mode == "floor" else x / y
