"""A compiled graph: steps that pass values through numbered slots, each emptied after its last use."""

from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.runtime.sizes import Reading
from ort_strategy.runtime.target import Target


@dataclass(frozen=True)
class Slot:
    """Stands for a slot's content among other arguments."""

    index: int


@dataclass(frozen=True)
class Feed:
    """A small tensor made of sizes, which a session cannot hold as a constant because they change between calls."""

    content: Any
    """One expression for a 0-d tensor, or a tuple of them."""
    dtype: torch.dtype


@dataclass(frozen=True)
class SessionStep:
    """Run an ONNX model, whose inputs are the slots `reads` and then the `feeds`."""

    model: bytes
    reads: tuple[int, ...]
    feeds: tuple[Feed, ...]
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

    target: Target
    arguments: int
    unused_arguments: tuple[int, ...]
    steps: tuple[SessionStep | TorchStep, ...]
    outputs: tuple[Any, ...]
