"""Chooses the activations that backward computes again, so that those that are kept fit a budget.

Forward is first cut into stretches where little passes from one to the next. That much is always kept, so backward
never has to bring back more than one stretch at a time. Of the rest, what frees most for least work goes first.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ort_strategy.ir import Node, Value, values_in
from ort_strategy.ir.layout import root_of
from ort_strategy.ir.usual_sizes import usual, usual_bytes, usual_elements
from ort_strategy.ops.families import PRODUCTS
from ort_strategy.ops.fused_attention import ATTENTION
from ort_strategy.ops.random import DROPOUT_MASK
from ort_strategy.torch_compat.operators import is_view

aten = torch.ops.aten

# Reading and writing one element takes about as long as this many steps of a matrix product.
_WORK_OF_AN_ELEMENT = 16


def within_budget(kept: Collection[Value], forward: Sequence[Node], results: Sequence[Any], share: float) -> set[Value]:
    """What to keep in place of `kept`, with about `share` of its activations' bytes. The caller may hold `results`."""
    returned = set(map(root_of, values_in(results)))
    made = values_in([node.outputs for node in forward])
    activations = {value: usual_bytes(value) for value in made if value in kept and value not in returned}
    borders = _borders(forward, activations)
    chosen, at_hand = set(kept), set(kept)

    def needs(value: Value) -> tuple[set[Node], set[Value]]:
        """The further nodes to run, and the further values to keep, in order to compute `value` again."""
        nodes, sources, pending = set(), set(), [value]
        while pending:
            step = pending.pop()
            if step is not value and step in at_hand:
                continue
            if step.node is None or step in borders or not _can_repeat(step.node):
                sources.add(step)
            elif step.node not in nodes:
                nodes.add(step.node)
                pending += step.node.inputs
        return nodes, sources

    excess = (1 - share) * sum(activations.values())
    for value in sorted(activations, key=lambda value: sum(map(_work, needs(value)[0])) / activations[value]):
        if excess <= 0:
            break
        nodes, sources = needs(value)
        freed = activations[value] - sum(usual_bytes(source) for source in sources if source.node)
        if freed > 0:
            excess -= freed
            chosen.remove(value)
            chosen.update(sources)
            at_hand.update(sources, values_in([node.outputs for node in nodes]))
    return chosen


def _can_repeat(node: Node) -> bool:
    """A user's operator may count its calls, or give another result the second time."""
    is_known = getattr(node.op, "namespace", "") in ("aten", "prims") or node.op in (ATTENTION, DROPOUT_MASK)
    return is_known and not node.ordered


def _borders(forward: Sequence[Node], activations: dict[Value, int]) -> set[Value]:
    """The values that pass between stretches. The square root of the activations' count makes the peak least."""
    born = {value: position for position, node in enumerate(forward) for value in values_in(node.outputs)}
    last_read = {root_of(value): position for position, node in enumerate(forward) for value in node.inputs}
    spans = {value: (born[value], end) for value, end in last_read.items() if value in born}
    changes: defaultdict[int, int] = defaultdict(int)
    for value, (start, end) in spans.items():
        changes[start] += usual_bytes(value)
        changes[end] -= usual_bytes(value)
    passing = list(itertools.accumulate(changes[position] for position in range(len(forward))))

    held = itertools.accumulate(sum(activations.get(x, 0) for x in values_in(node.outputs)) for node in forward)
    stretches, total = math.isqrt(len(activations)), sum(activations.values())
    near_border = defaultdict(list)
    for position, so_far in enumerate(held if total else ()):
        near_border[round(so_far * stretches / total)].append(position)
    cuts = [min(near, key=passing.__getitem__) for border, near in near_border.items() if 0 < border < stretches]
    return {value for value, (start, end) in spans.items() if any(start <= cut < end for cut in cuts)}


def _work(node: Node) -> int:
    """A rough count of multiplications."""
    if is_view(node.op):
        return 0
    per_element = _WORK_OF_AN_ELEMENT
    if node.op in PRODUCTS:
        per_element += usual(node.args[-1].type.shape[-2])
    elif node.op is aten.convolution.default:
        per_element += math.prod(map(usual, node.args[1].type.shape[1:]))
    elif node.op is ATTENTION:
        per_element += 4 * usual(node.args[1].type.shape[-2])
    return per_element * sum(map(usual_elements, values_in(node.outputs)))
