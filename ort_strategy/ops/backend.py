"""What the compiler asks of a device. The package `backends` has the answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ort_strategy.ir import Graph, Layout, Node, Value, computing_dtype
from ort_strategy.runtime.plan import Model, Plan

Substitute = Callable[..., Any]
"""Traced in place of an operator, after autocast and before autograd.

It takes the options, the back end, the original operator and its arguments, and gives results with eager's strides.
"""


@dataclass(frozen=True)
class Passes:
    """Each rewrites what it is given in place."""

    joint: Sequence[Callable[[Graph], None]] = ()
    """On ATen operators, while forward and backward are one graph."""
    partitioned: Sequence[Callable[[Graph, Any], None]] = ()
    """On the forward graph and its `Backward`, once it is known which values are saved."""
    forward: Sequence[Callable[[Graph, int], None]] = ()
    """On the ATen operators of a forward graph, and the number of its outputs that are results.

    The rest serve only the derivative of those. The passes are left out if the user has written any of backward.
    """
    backward: Sequence[Callable[[Graph], None]] = ()
    """On the ATen operators of a backward graph, once it is known which results have a gradient."""
    lowered: Sequence[Callable[[Any], None]] = ()
    """On the `Builder` that holds a graph of primitives, which may stand for several repeated blocks."""
    whole: Sequence[Callable[[Graph], None]] = ()
    """On a lowered graph that has a copy of each block. They are left out where blocks share sessions."""


class Emitter(Protocol):
    """Writes one kind of session. Neighbouring nodes with equal emitters share a session."""

    @property
    def holds_inputs(self) -> bool:
        """Whether a session keeps its inputs until it ends."""

    def emit(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[Model, Sequence[Value]]:
        """The model, and the values that it reads. Views and sources are not in `nodes`: it writes what it needs."""


class Backend(Protocol):
    """Everything outside a graph that decides where its operators run. It is plain data, and part of the cache key."""

    @property
    def device(self) -> torch.device: ...

    @property
    def fuses(self) -> bool:
        """Whether pointwise work is near free, and a dropout mask can be drawn again from its seed."""

    @property
    def holds_halves(self) -> bool:
        """Whether half-precision values stay so between operators, and are multiplied as they are."""

    @property
    def least_stage_bytes(self) -> int:
        """How large the gradients are that backward hands on together. Each stage costs the host some time."""

    @property
    def reuses_sessions(self) -> bool:
        """Whether a session costs so little to start that repeated blocks may each be a run of the same one.

        If not, a block is still lowered once, and its nodes are copied.
        """

    @property
    def substitutes(self) -> Mapping[Any, Substitute]: ...

    @property
    def symbolics(self) -> Mapping[Any, Callable[..., Any]]:
        """Asked after the user's, and before the built-in ones."""

    @property
    def passes(self) -> Passes: ...

    def memory_order(self, operands: Sequence[Layout]) -> tuple[int, ...] | None:
        """How to store a primitive's result, from its outermost dimension to its innermost, if not in their order."""

    def check(self, node: Node, lowered: Sequence[Node], *, custom: bool) -> None:
        """Raise `UnsupportedError` or `KeptInTorch` unless it can run what a symbolic, perhaps the user's, wrote."""

    def calls_in_session(self, node: Node) -> bool:
        """Whether an ATen node that it cannot run should become a `TorchKernel`."""

    def emitter_for(self, node: Node) -> Emitter | None:
        """For a node of a lowered graph. None leaves it to torch, between sessions."""

    def is_proven(self, plan: Plan) -> bool:
        """False if some of it has never been tested on hardware. Its first call is then compared with torch."""


def can_fuse(backend: Backend, x: torch.Tensor) -> bool:
    """Whether the back end's own kernels, which compute in float32, can take `x`."""
    return backend.fuses and x.device == backend.device and computing_dtype(x.dtype) == torch.float32
