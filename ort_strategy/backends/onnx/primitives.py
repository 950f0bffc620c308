"""Each primitive in stock ONNX operators, steering round the places where ONNX Runtime differs from torch."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from onnx_ir import Value

from ort_strategy.backends.onnx.writer import Writer
from ort_strategy.ir import Node, Prim
from ort_strategy.ops.reductions import is_count
from ort_strategy.runtime.ort import IS_TRAINING_BUILD

Rule: TypeAlias = Callable[..., Value]
"""Takes the writer, the node, and the node's inputs as ONNX values."""

_SAME_IN_ONNX = {
    Prim.COPY: "Identity",
    Prim.NEG: "Neg",
    Prim.ABS: "Abs",
    Prim.EXP: "Exp",
    Prim.LOG: "Log",
    Prim.SIN: "Sin",
    Prim.COS: "Cos",
    Prim.FLOOR: "Floor",
    Prim.ISNAN: "IsNaN",
    Prim.NOT: "Not",
    Prim.ADD: "Add",
    Prim.SUB: "Sub",
    Prim.MUL: "Mul",
    Prim.DIV: "Div",
    Prim.POW: "Pow",
    Prim.MAXIMUM: "Max",
    Prim.MINIMUM: "Min",
    Prim.EQ: "Equal",
    Prim.LT: "Less",
    Prim.LE: "LessOrEqual",
    Prim.AND: "And",
    Prim.OR: "Or",
}


def _same(name: str) -> Rule:
    return lambda w, node, *inputs: w.op(name, *inputs)


RULES: dict[Prim, Rule] = {
    **{prim: _same(name) for prim, name in _SAME_IN_ONNX.items()},
    Prim.SCALAR: lambda w, node: w.literal(node.kwargs["value"], node.output.type.dtype),
    Prim.SIZES: lambda w, node: w.sizes(node.kwargs["sizes"]),
    Prim.CONSTANT: lambda w, node: w.constant(node.kwargs["value"]),
    Prim.RESHAPE: lambda w, node, x: w.op("Reshape", x, w.sizes(node.output.type.shape), allowzero=1),
    Prim.PERMUTE: lambda w, node, x: w.op("Transpose", x, perm=node.kwargs["order"]),
    Prim.EXPAND: lambda w, node, x: w.op("Expand", x, w.sizes(node.output.type.shape)),
    Prim.CAST: lambda w, node, x: w.cast(x, node.output.type.dtype),
    Prim.ROUND: lambda w, node, x: w.cast(w.cast(x, node.kwargs["to"]), node.output.type.dtype),
    Prim.FMA: lambda w, node, a, b, c: w.op("Add", w.op("Mul", a, b), c),
    Prim.CONCAT: lambda w, node, *inputs: w.op("Concat", *inputs, axis=node.kwargs["dim"]),
}


def _rule(prim: Prim) -> Callable[[Rule], Rule]:
    return lambda rule: RULES.setdefault(prim, rule)


def _number(w: Writer, node: Node, value: float) -> Value:
    return w.literal(value, node.output.type.dtype)


@_rule(Prim.SLICE)
def _slice(w: Writer, node: Node, x: Value) -> Value:
    dim, start, step = (node.kwargs[name] for name in ("dim", "start", "step"))
    stop = start + node.output.type.shape[dim] * step
    return w.op("Slice", x, *(w.sizes([bound]) for bound in (start, stop, dim, step)))


@_rule(Prim.WHERE)
def _where(w: Writer, node: Node, condition: Value, chosen: Value, otherwise: Value) -> Value:
    if node.output.type.dtype == torch.bool:
        return w.op("Or", w.op("And", condition, chosen), w.op("And", w.op("Not", condition), otherwise))
    if not node.output.type.dtype.is_floating_point or _is_plain_number(node.args[1]):
        return w.op("Where", condition, chosen, otherwise)
    # Where drops the sign of a chosen -0.0, but keeps that of the other operand.
    opposite = w.op("Not", condition)
    if _is_plain_number(node.args[2]):
        return w.op("Where", opposite, otherwise, chosen)
    one = _number(w, node, 1.0)
    return w.op("Mul", w.op("Where", opposite, one, chosen), w.op("Where", condition, one, otherwise))


def _is_plain_number(operand: Any) -> bool:
    return operand.op is Prim.SCALAR and repr(operand.node.kwargs["value"]) != "-0.0"


@_rule(Prim.SQRT)
def _sqrt(w: Writer, node: Node, x: Value) -> Value:
    root = w.op("Sqrt", x)
    # The training build gives NaN for infinity.
    return w.op("Where", w.op("Equal", x, _number(w, node, math.inf)), x, root) if IS_TRAINING_BUILD else root


@_rule(Prim.ERF)
def _erf(w: Writer, node: Node, x: Value) -> Value:
    # Older releases give 1 for NaN.
    return w.op("Where", w.op("IsNaN", x), x, w.op("Erf", x))


@_rule(Prim.SIGMOID)
def _sigmoid(w: Writer, node: Node, x: Value) -> Value:
    # Sigmoid is 0 from -18 down, and can exceed 1.
    return w.op("Reciprocal", w.op("Add", w.op("Exp", w.op("Neg", x)), _number(w, node, 1.0)))


@_rule(Prim.TANH)
def _tanh(w: Writer, node: Node, x: Value) -> Value:
    # Tanh can exceed 1, which would turn its gradient's sign.
    return w.op("Clip", w.op("Tanh", x), _number(w, node, -1.0), _number(w, node, 1.0))


@_rule(Prim.LOG1P)
def _log1p(w: Writer, node: Node, x: Value) -> Value:
    # Kahan's correction for what adding 1 rounds away.
    one = _number(w, node, 1.0)
    total = w.op("Add", x, one)
    corrected = w.op("Mul", w.op("Log", total), w.op("Div", x, w.op("Sub", total, one)))
    is_own_result = w.op("Or", w.op("Equal", total, one), w.op("Equal", x, _number(w, node, math.inf)))
    return w.op("Where", is_own_result, x, corrected)


@_rule(Prim.EXPM1)
def _expm1(w: Writer, node: Node, x: Value) -> Value:
    one = _number(w, node, 1.0)
    power = w.op("Exp", x)
    direct = w.op("Sub", power, one)
    corrected = w.op("Where", w.op("Equal", power, one), x, w.op("Mul", direct, w.op("Div", x, w.op("Log", power))))
    return w.op("Where", w.op("Less", w.op("Abs", x), one), corrected, direct)


@_rule(Prim.SUM)
def _sum(w: Writer, node: Node, x: Value) -> Value:
    dtype = node.output.type.dtype
    if not dtype.is_floating_point and not is_count(node.args[0]):
        return w.cast(_exact_sum(w, node, w.cast(x, torch.int64)), dtype)
    # ReduceSum adds in one running total, which drifts by percents over millions of float32 terms.
    return w.cast(w.op("ReduceSum", w.cast(x, torch.float64), w.sizes(node.kwargs["dims"])), dtype)


def _exact_sum(w: Writer, node: Node, x: Value) -> Value:
    """ReduceSum adds integers as float64, so it is given their upper and lower halves apart."""
    dims, radix = w.sizes(node.kwargs["dims"]), w.literal(2**32, torch.int64)
    upper = w.op("Div", x, radix)
    lower = w.op("Sub", x, w.op("Mul", upper, radix))
    return w.op("Add", w.op("Mul", w.op("ReduceSum", upper, dims), radix), w.op("ReduceSum", lower, dims))


@_rule(Prim.MAX)
def _max(w: Writer, node: Node, x: Value) -> Value:
    dims = w.sizes(node.kwargs["dims"])
    largest = w.op("ReduceMax", x, dims)
    if not node.output.type.dtype.is_floating_point:
        return largest
    # ReduceMax skips NaN.
    has_nan = w.cast(w.op("ReduceMax", w.cast(w.op("IsNaN", x), torch.uint8), dims), torch.bool)
    return w.op("Where", has_nan, _number(w, node, math.nan), largest)
