"""What a graph's autograd node keeps for backward, where eager's many nodes would differ from one."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.ir import Graph, Value, values_in


@dataclass(frozen=True)
class Saving:
    """Positions are those of the saved values. Sets of differentiable results are bit masks."""

    detached: tuple[int, ...]
    """Arguments of which eager would keep a view or a result, and so not see a later assignment to `.data`."""
    unversioned: tuple[int, ...]
    """Running statistics, which eager's batch norm updates without autograd's knowledge."""
    needed_by: tuple[int, ...]
    """For each saved value, the results whose backward reads it."""
    entangled: tuple[int, ...]
    """For each result, those whose backward frees in eager what its own needs."""

    def prepare(self, saved: list[Any]) -> list[Any]:
        for position in self.detached:
            saved[position] = saved[position].detach()
        for position in self.unversioned:
            saved[position] = saved[position].data
        return saved


def dependence(backward: Graph, saved: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`needed_by` and `entangled`."""
    flow: defaultdict[Value, int] = defaultdict(int, {x: 1 << i for i, x in enumerate(backward.inputs[saved:])})
    shared, flows = set(flow.values()), []
    for node in backward.nodes:
        results = 0
        for value in node.inputs:
            results |= flow[value]
        flows.append(results)
        flow.update(dict.fromkeys(values_in(node.outputs), results))
        if not all(flow[value] for value in node.inputs):
            shared.add(results)
    every = (1 << len(backward.inputs[saved:])) - 1
    needs: defaultdict[Value, int] = defaultdict(int, {x: flow[x] or every for x in values_in(backward.outputs)})
    for node, results in zip(reversed(backward.nodes), reversed(flows), strict=True):
        for value in () if results else values_in(node.outputs):
            results |= needs[value]
        for value in node.inputs:
            needs[value] |= results or every
    entangled = [0] * every.bit_length()
    for results in shared:
        entangled = [mask | results if results >> position & 1 else mask for position, mask in enumerate(entangled)]
    return tuple(needs[value] for value in backward.inputs[:saved]), tuple(entangled)


class Leftovers:
    """The saved values of the results that may still get a backward of their own, such as a second head.

    Autograd would let go of them all at once, and refuse them all if the optimizer has changed one head's weights.
    """

    def __init__(self, saving: Saving, saved: Sequence[Any]) -> None:
        self._saving, self.results = saving, (1 << len(saving.entangled)) - 1
        self._kept: list[tuple[torch.Tensor, int] | None] = [(x.detach(), x._version) for x in saved]

    def serve(self, present: Sequence[bool]) -> bool:
        return not _mask(present) & ~self.results

    def take(self, present: Sequence[bool]) -> list[torch.Tensor | None]:
        needed = itertools.compress(self._kept, (results & _mask(present) for results in self._saving.needed_by))
        if any(x._version != version for x, version in filter(None, needed)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        return [each and each[0] for each in self._kept]

    def release(self, present: Sequence[bool]) -> None:
        """What eager frees in a backward of the results that are `present`."""
        for entangled in itertools.compress(self._saving.entangled, present):
            self.results &= ~entangled
        pairs = zip(self._kept, self._saving.needed_by, strict=True)
        self._kept = [each if needed_by & self.results else None for each, needed_by in pairs]


def _mask(present: Sequence[bool]) -> int:
    return sum(is_present << position for position, is_present in enumerate(present))
