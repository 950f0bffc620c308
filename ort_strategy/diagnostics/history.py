"""Finds the arithmetic that a step does between the calls of its modules, in the autograd history of its loss."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from ort_strategy.diagnostics.arithmetic import OUR_FUNCTION, STEP, Sample, Uncaptured
from ort_strategy.diagnostics.flops import operations
from ort_strategy.diagnostics.statistics import Statistics, Step
from ort_strategy.diagnostics.steps import Call, recent_calls
from ort_strategy.torch_compat.autograd import nodes_from, results_of, sequence_number

# The operator of each kind of node, and the position of its left operand.
_PRODUCTS = {"Mm": ("mm", 0), "Bmm": ("bmm", 0), "Addmm": ("addmm", 1), "Baddbmm": ("baddbmm", 1)}


def step_from_history(roots: Iterable[Any], model: Statistics) -> Step:
    """A step of which `model` is known to be part. Work with no gradient leaves no node."""
    counts, reached, calls = Counter[Uncaptured](), set[Call](), list(reversed(recent_calls))
    for node in nodes_from(roots):
        op, count = _arithmetic(node)
        if not count and op != OUR_FUNCTION:
            continue
        number = sequence_number(node)
        if call := next((call for call in calls if number in call.nodes), None):
            reached.add(call)
        elif count:
            counts[Uncaptured(f"aten::{op}", STEP, on_purpose=False)] += count
    return Step(
        {model, *(call.model for call in reached)}, Counter(call.key for call in reached), Sample(outside=counts)
    )


def _arithmetic(node: Any) -> tuple[str, int]:
    """Forward's and backward's. Only the shapes of operands that need a gradient are known."""
    kind = node.name().partition("Backward")[0]
    if kind not in _PRODUCTS and not kind.startswith(("Convolution", "ScaledDotProduct")):
        return kind, 0
    if isinstance(node, torch.autograd.function.FunctionCtx) or _has_nested_tensor(node):
        return kind, 0
    result = results_of(node)[0].shape
    shapes = [earlier and results_of(earlier)[index].shape for earlier, index in node.next_functions]
    if kind in _PRODUCTS:
        op, first = _PRODUCTS[kind]
        left, right = shapes[first : first + 2]
        depth = left[-1] if left else right[-2] if right else 0
        return op, 2 * math.prod(result) * depth * (1 + bool(left) + bool(right))
    if kind == "Convolution":
        x, filters = shapes[:2]
        forward = operations("convolution", [x or result, filters], result) if filters else 0
        return "convolution", forward * (2 + bool(x))
    return "attention", 3 * operations("attention", shapes) if all(shapes[:3]) else 0


def _has_nested_tensor(node: Any) -> bool:
    operands = (results_of(earlier)[index] for earlier, index in node.next_functions if earlier)
    return any(x.is_nested_tensor for x in (*results_of(node), *operands))
