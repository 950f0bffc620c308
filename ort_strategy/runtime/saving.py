"""What a graph's autograd node keeps for backward, where eager's many nodes would differ from one."""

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

    def remaining(self, results: int, present: Sequence[bool]) -> int:
        """Those of `results` that can still have a backward of their own, after one of those that are `present`."""
        for position, is_present in enumerate(present):
            results &= ~self.entangled[position] if is_present else results
        return results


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
    """The saved values of the results that a backward did not reach, such as a second head. Autograd has let go."""

    def __init__(self, saving: Saving, saved: Sequence[Any], results: int) -> None:
        self.results = results
        self._kept = [
            (x.detach(), x._version) if needed_by & results else None
            for x, needed_by in zip(saved, saving.needed_by, strict=True)
        ]

    def serve(self, present: Sequence[bool]) -> bool:
        return all(self.results >> position & 1 for position, is_present in enumerate(present) if is_present)

    def take(self) -> list[torch.Tensor | None]:
        if any(x._version != version for x, version in filter(None, self._kept)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        return [each and each[0] for each in self._kept]
