"""The ways of running a model that are compared."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ort_strategy


@dataclass(frozen=True)
class Contender:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For `ORTModule`, or for `torch.compile`."""

    def wrap(self, model: nn.Module) -> Any:
        if self == EAGER:
            return model
        if self == REGIONAL_INDUCTOR:
            for block in (each for part in model.modules() if isinstance(part, nn.ModuleList) for each in part):
                block.compile()
            return model
        if self.name.startswith(INDUCTOR.name):
            return torch.compile(model, **self.options)
        return ort_strategy.ORTModule(model, self.options)


EAGER, INDUCTOR, ORT = Contender("eager"), Contender("Inductor"), Contender("ORT")
REGIONAL_INDUCTOR = Contender("Inductor, block by block")


def use_caches_in(folder: Path) -> None:
    """A process is cold if it is the first to be given `folder`, and warm otherwise."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["ORT_STRATEGY_CACHE_DIR"] = str(folder / "ort")


def turns(contenders: Sequence[Contender], rounds: int) -> Iterator[Contender]:
    """Each has one in every round, and each round is opened by another."""
    for number in range(rounds):
        first = number % len(contenders)
        yield from [*contenders[first:], *contenders[:first]]
