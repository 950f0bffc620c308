"""A compiled graph: steps that pass values through numbered slots, each emptied after its last use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from ort_strategy.options import Options
from ort_strategy.runtime.sizes import Bindings, Reading


@dataclass(frozen=True)
class Slot:
    """Stands for a slot's content among other arguments."""

    index: int


SessionCall = Callable[[list[torch.Tensor], Bindings], list[torch.Tensor]]
"""Runs a session. It may empty the list of inputs, so that each is freed after its last use."""


class Model(Protocol):
    """An ONNX model, with all else that its back end needs to run it. It is plain data."""

    @property
    def serialised(self) -> bytes: ...

    def load(self, options: Options, returns_pages: bool, sessions: int) -> SessionCall:
        """Raises `UnsupportedError` if ONNX Runtime refuses it.

        `returns_pages` is for an outsized result. `sessions` is the number that its plan runs, which share any budget.
        """


@dataclass(frozen=True)
class SessionStep:
    """Run a model on the slots `reads`."""

    model: Model
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    releases: tuple[int, ...] = ()


@dataclass(frozen=True)
class TorchStep:
    """Call a torch operator. Its flattened results go to `writes`, and may bind further symbols."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    binds: tuple[Reading, ...] = ()
    releases: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    """The arguments fill the first slots."""

    device: torch.device
    arguments: int
    unused_arguments: tuple[int, ...]
    steps: tuple[SessionStep | TorchStep, ...]
    outputs: tuple[Any, ...]

    @classmethod
    def of(
        cls, device: torch.device, arguments: int, steps: Sequence[SessionStep | TorchStep], outputs: Sequence[Any]
    ) -> "Plan":
        """Works out what each step releases."""
        live, releasing = {output.index for output in outputs if isinstance(output, Slot)}, []
        for step in reversed(steps):
            releasing.append(replace(step, releases=tuple({*step.reads, *step.writes} - live)))
            live.update(step.reads)
        unused = tuple(index for index in range(arguments) if index not in live)
        return cls(device, arguments, unused, tuple(reversed(releasing)), tuple(outputs))


@dataclass(frozen=True)
class Stage:
    """Some outputs of a backward plan, which are handed on before the rest are computed."""

    outputs: tuple[int, ...]
    arguments: tuple[int, ...]
    """Those that the plan must be done with by then: a hook may update a weight as soon as its gradient arrives."""
