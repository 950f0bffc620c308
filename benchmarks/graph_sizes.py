"""How the time of an export grows with the graph. No layer is like another, so none is spared as a repeat."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ort_strategy
from benchmarks import worker

USUAL, TENFOLD = 20, 200


class Chain(nn.Sequential):
    def __init__(self, count: int) -> None:
        layers = ([nn.Linear(8 + i, 9 + i), nn.LayerNorm(9 + i), nn.GELU()] for i in range(count))
        super().__init__(*(each for layer in layers for each in layer))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).square().mean()


class Heads(nn.ModuleList):
    def __init__(self, count: int) -> None:
        super().__init__(nn.Linear(8, 2 + i) for i in range(count))

    def forward(self, x: Tensor) -> Tensor:
        labels = (x[:, 0] > 0).long()
        return torch.stack([F.cross_entropy(head(x), labels) for head in self]).sum()


class Unrolled(nn.Linear):
    def __init__(self, count: int) -> None:
        super().__init__(8, 8)
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        state = torch.zeros_like(x)
        for _ in range(self.count):
            state = (super().forward(state) + x).tanh() * state.sigmoid()
        return state.sum()


GRAPHS: dict[str, Callable[[int], nn.Module]] = {
    "layers of different widths": Chain,
    "heads with a loss each": Heads,
    "steps of a loop with one weight": Unrolled,
}


def export_seconds(name: str) -> list[float]:
    """Of the first forward and backward, at each of the two sizes, in a process that has exported before."""
    with tempfile.TemporaryDirectory() as caches, worker.fresh_process(Path(caches)) as process:
        return [process(_first_step_seconds, name, count) for count in (2, USUAL, TENFOLD)][1:]


def _first_step_seconds(name: str, count: int) -> float:
    model, start = ort_strategy.ORTModule(GRAPHS[name](count), ort_strategy.Options(strict=True)), time.perf_counter()
    model(torch.randn(5, 8)).backward()
    return time.perf_counter() - start
