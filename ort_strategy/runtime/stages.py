"""Hands a large graph's gradients to autograd in stages, each from a node of its own, while backward goes on.

So accumulating them never holds two whole sets, and DDP reduces those of one block while the next is computed.
"""

import functools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, cast

import torch

from ort_strategy.runtime.input_hooks import InputHooks
from ort_strategy.runtime.plan import Stage
from ort_strategy.torch_compat.dynamo import keep_in_python
from ort_strategy.torch_compat.private import DisableAutocast, current_graph_task_id, execution_engine


class Relay:
    """Carries one call's backward from the graph's own node along the chain of its stages."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments: Sequence[Any] = arguments
        """Until forward takes them."""
        self._passes: dict[int, Iterator[Sequence[Any]]] = {}

    def link(self, stages: Sequence[Stage], activations: Sequence[int], device: torch.device) -> torch.Tensor | None:
        """A tensor whose history is a node for each stage, and then that stage's arguments."""
        token = None
        for stage in reversed(stages):
            given = [self.arguments[position] for position in stage.outputs]
            watched = [rank for rank, position in enumerate(stage.outputs) if position in activations]
            token = _apply(self, watched, device, token, *given)
        return token

    def start(self, gradients: Iterator[Sequence[Any]]) -> None:
        self._passes[task := current_graph_task_id()] = gradients
        # A pass that wants only some gradients does not run every stage.
        execution_engine.queue_callback(functools.partial(self._end, task))

    def _end(self, task: int) -> None:
        del self._passes[task]

    def advance(self) -> Sequence[Any] | None:
        if (gradients := self._passes.get(current_graph_task_id())) is None:
            return None
        with DisableAutocast():
            return next(gradients)


class ORTGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, relay: Relay, watched: Sequence[int], device: torch.device, later: Any, *arguments: torch.Tensor
    ) -> torch.Tensor:
        ctx.relay, ctx.count, ctx.input_hooks = relay, len(arguments), InputHooks(arguments, watched)
        ctx.set_materialize_grads(False)
        # Autograd runs a node in the thread of its result's device, and on the stream that forward had there.
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Any, ...]:
        gradients = ctx.relay.advance() or [None] * ctx.count
        ctx.input_hooks.shield(ctx, gradients)
        return None, None, None, None, *gradients


keep_in_python(cast(FunctionType, ORTGradients.backward))
_apply = super(torch.autograd.Function, ORTGradients).apply
