"""Finds the arithmetic that a step does between the calls of its modules, in the autograd history of its loss."""

import contextlib
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ort_strategy.diagnostics.arithmetic import Uncaptured, operations
from ort_strategy.torch_compat.private import next_sequence_number

STEP = "the code between the calls of modules"

# The operator of each kind of node, and the position of its left operand.
_PRODUCTS = {"Mm": ("mm", 0), "Bmm": ("bmm", 0), "Addmm": ("addmm", 1), "Baddbmm": ("baddbmm", 1)}

recent_calls = deque[range](maxlen=4096)
"""The sequence numbers of the nodes that were made inside each captured call, of any model."""


@contextlib.contextmanager
def as_part_of_a_call() -> Iterator[None]:
    """For work that a call's own sample counts."""
    first_node = next_sequence_number()
    yield
    if nodes := range(first_node, next_sequence_number()):
        recent_calls.append(nodes)


def between_calls(loss: Tensor) -> Counter[Uncaptured]:
    """Work with no gradient leaves no node."""
    counts, calls = Counter[Uncaptured](), list(recent_calls)
    for node in nodes_under(loss):
        op, count = _arithmetic(node)
        if count and not any(node._sequence_nr() in call for call in calls):
            counts[Uncaptured(f"aten::{op}", STEP, on_purpose=False)] += count
    return counts


def nodes_under(x: Tensor) -> Iterator[Any]:
    return nodes_from([x.grad_fn])


def nodes_from(nodes: Iterable[Any]) -> Iterator[Any]:
    """They, and all that backward reaches from them."""
    seen, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def _arithmetic(node: Any) -> tuple[str, int]:
    """Forward's and backward's. Only the shapes of operands that need a gradient are known."""
    kind = node.name().partition("Backward")[0]
    if kind not in _PRODUCTS and not kind.startswith(("Convolution", "ScaledDotProduct")):
        return kind, 0
    result = node._input_metadata[0].shape
    shapes = [earlier and earlier._input_metadata[index].shape for earlier, index in node.next_functions]
    if kind in _PRODUCTS:
        op, first = _PRODUCTS[kind]
        left, right = shapes[first : first + 2]
        depth = left[-1] if left else right[-2] if right else 0
        return op, 2 * math.prod(result) * depth * (1 + bool(left) + bool(right))
    if kind == "Convolution":
        x, filters = shapes[:2]
        return "convolution", operations("convolution", [x or result, filters], result) * (
            2 + bool(x)
        ) if filters else 0
    return "attention", 3 * operations("attention", shapes) if all(shapes[:3]) else 0
