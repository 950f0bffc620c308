"""How much arithmetic an operator does. Only products, convolutions, attention and recurrent layers count."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

Count = Any
"""Multiplications and additions: a number, or an expression of sizes."""

BACKWARD_FACTOR = 2
"""What backward costs, as a multiple of forward, if every operand needs a gradient."""
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}


def operations(name: str, operands: Sequence[Sequence[Any]], result: Sequence[Any] = ()) -> Count:
    """Of the operator `name`, from the shapes of its leading arguments and of its first result."""
    if (product := name.removesuffix("_")) in PRODUCTS:
        left, right = operands[PRODUCTS[product] :][:2]
        return 2 * math.prod(left) * right[-1]
    if name == "grouped_mm_fallback_backward":
        return BACKWARD_FACTOR * operations("_grouped_mm", operands)
    if name in ("recurrence", "recurrence_gradient"):
        return 2 * operands[0][0] * math.prod(operands[2])
    if name == "convolution":
        x, filters = operands[:2]
        # Each pixel of the smaller image meets every weight. With no result to go by, that is taken to be the input.
        is_transposed = not result or result[1] != filters[0]
        return 2 * x[0] * math.prod((x if is_transposed else result)[2:]) * math.prod(filters)
    if name == "convolution_backward":
        return BACKWARD_FACTOR * operations("convolution", operands[1:], operands[0])
    if name.startswith(("_scaled_dot_product", "attention")) and not name.endswith("_math"):
        is_backward = name.endswith(("backward", "gradient"))
        queries, keys, values = operands[is_backward:][:3]
        return (
            (BACKWARD_FACTOR if is_backward else 1) * 2 * math.prod(queries[:-1]) * keys[-2] * (keys[-1] + values[-1])
        )
    if name.startswith("mkldnn_rnn_layer"):
        x, *weights = operands[:3]
        return (
            (BACKWARD_FACTOR if name.endswith("backward") else 1) * 2 * math.prod(x[:-1]) * sum(map(math.prod, weights))
        )
    if name == "_cudnn_rnn":
        return 2 * math.prod(operands[0][:-1]) * math.prod(operands[3])
    return 0


def evaluated(count: Count, sizes: Mapping[sympy.Symbol, Any]) -> int:
    """A size that only backward finds out counts as 1."""
    count = sympy.sympify(count)
    return int(count.xreplace({symbol: sizes.get(symbol, 1) for symbol in count.free_symbols}))
