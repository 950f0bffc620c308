"""Division that rounds down: one kernel for int64, and torch's for floats."""

from typing import Any

import torch

from ort_strategy.backends.cpu.stock import on_floats
from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ops import Builder
from ort_strategy.ops.tensor import Operand

aten = torch.ops.aten


@native(aten.floor_divide.default)
def floor_divide(g: Builder, x: Operand, y: Operand) -> Any:
    return _divide(g, x, y, remainder=False)


@native(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(g: Builder, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Any:
    return floor_divide(g, x, y) if rounding_mode == "floor" else NotImplemented


@native(aten.remainder.Tensor, aten.remainder.Scalar)
def remainder(g: Builder, x: Operand, y: Operand) -> Any:
    return _divide(g, x, y, remainder=True)


def _divide(g: Builder, x: Operand, y: Operand, remainder: bool) -> Any:
    dtype, shape = g.result.dtype, g.result.shape
    if dtype != torch.int64:
        return on_floats(g)
    dividend, divisor = g.tensor(x, dtype).expand(shape), g.tensor(y, dtype)
    divisor = divisor if divisor.count() == 1 else divisor.expand(shape)
    return g.native("IntegerDivision", dividend, divisor, results=[(dtype, shape)], remainder=int(remainder))[0]
