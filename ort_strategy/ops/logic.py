"""Comparisons, logic and selection."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ort_strategy.ir import computing_dtype
from ort_strategy.ops.arithmetic import promoting
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Operand, Tensor

aten = torch.ops.aten


def common_dtype(g: Builder, x: Operand, y: Operand) -> torch.dtype:
    """That to which torch promotes two arguments of the operator being lowered."""

    def example(operand: Operand) -> Any:
        if isinstance(operand, Tensor):
            return torch.empty([0] * min(operand.rank, 1), dtype=g.traced_dtypes[operand], device="meta")
        return operand if isinstance(operand, int | float) else 0 if operand.is_integer else 0.0

    return torch.result_type(example(x), example(y))


def _in_common_dtype(g: Builder, x: Operand, y: Operand) -> list[Tensor]:
    """The operands of a comparison, promoted as torch promotes them. A half equals the 0.1 that it was made from."""

    def promoted(operand: Operand) -> Tensor:
        if isinstance(operand, Tensor) and g.traced_dtypes[operand] == dtype:
            return operand
        return g.tensor(operand, dtype).to(computing_dtype(dtype))

    dtype = common_dtype(g, x, y)
    dtype = torch.float32 if dtype == torch.bool else dtype
    return [promoted(x), promoted(y)]


_COMPARISONS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    aten.eq: Tensor.eq,
    aten.ne: lambda x, y: ~x.eq(y),
    aten.lt: lambda x, y: x < y,
    aten.le: lambda x, y: x <= y,
    aten.gt: lambda x, y: x > y,
    aten.ge: lambda x, y: x >= y,
}
for _op, _comparison in _COMPARISONS.items():
    built_in(_op.Tensor, _op.Scalar)(lambda g, x, y, compare=_comparison: compare(*_in_common_dtype(g, x, y)))


@built_in(aten.where.self)
def where(g: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return g.where(condition.to(torch.bool), x.to(g.result.dtype), y.to(g.result.dtype))


@built_in(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(g: Builder, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return g.where(mask, g.tensor(value, x.dtype), x)


@built_in(aten.isnan.default)
def isnan(g: Builder, x: Tensor) -> Tensor:
    return x.isnan() if x.dtype.is_floating_point else g.full(x.shape, False, torch.bool)


@built_in(aten.isinf.default)
def isinf(g: Builder, x: Tensor) -> Tensor:
    return x.abs().eq(math.inf) if x.dtype.is_floating_point else g.full(x.shape, False, torch.bool)


@promoting(aten.logical_not.default, aten.bitwise_not.default)
def not_(g: Builder, x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else g.op("BitwiseNot", x, shape=x.shape)


@promoting(aten.logical_and.default, aten.bitwise_and, operands=2)
def and_(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == torch.bool else g.op("BitwiseAnd", x, y, shape=g.result.shape)


@promoting(aten.logical_or.default, aten.bitwise_or, operands=2)
def or_(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype == torch.bool else g.op("BitwiseOr", x, y, shape=g.result.shape)


@promoting(aten.logical_xor.default, aten.bitwise_xor, operands=2)
def xor(g: Builder, x: Tensor, y: Tensor) -> Tensor:
    return ~x.eq(y) if x.dtype == torch.bool else g.op("BitwiseXor", x, y, shape=g.result.shape)
