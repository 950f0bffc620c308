"""Runs a plan."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ort_strategy.ir.graph import leaves, map_arguments
from ort_strategy.options import SkipCheck
from ort_strategy.runtime.plan import Plan, SessionStep, Slot, TorchStep
from ort_strategy.runtime.session import Session
from ort_strategy.runtime.sizes import Bindings, Number, evaluate, symbols_in
from ort_strategy.runtime.target import Target

_REMEMBERED_SHAPES = 256


class Executor:
    """A plan with its sessions loaded. Several threads may call it at once."""

    def __init__(self, plan: Plan, skip_check: SkipCheck = SkipCheck.NONE) -> None:
        """Raises `UnsupportedError` if ONNX Runtime refuses one of the plan's models."""
        self.plan = plan
        self.sessions = sum(isinstance(step, SessionStep) for step in plan.steps)
        self._steps: list[tuple[Callable[[list[Any], Bindings], Any], tuple[int, ...], tuple[int, ...]]] = [
            (
                _SessionCall(step, plan.target, skip_check)
                if isinstance(step, SessionStep)
                else functools.partial(_call_torch, step),
                step.writes,
                step.releases,
            )
            for step in plan.steps
        ]

    def __call__(self, arguments: list[Any], bindings: Bindings) -> list[Any]:
        """Takes over `arguments`, so that each can be freed after its last use. May add to `bindings`."""
        slots = arguments
        slots.extend([None] * (self.plan.slots - len(slots)))
        for index in self.plan.unused_arguments:
            slots[index] = None
        for call, writes, releases in self._steps:
            for index, result in zip(writes, call(slots, bindings), strict=True):
                slots[index] = result
            for index in releases:
                slots[index] = None
        return [_resolve(slots, bindings, output) for output in self.plan.outputs]


def _resolve(slots: list[Any], bindings: Bindings, leaf: Any) -> Any:
    return slots[leaf.index] if isinstance(leaf, Slot) else evaluate(leaf, bindings)


def _call_torch(step: TorchStep, slots: list[Any], bindings: Bindings) -> list[Any]:
    args, kwargs = map_arguments(functools.partial(_resolve, slots, bindings), (step.args, step.kwargs))
    results = list(leaves(step.op(*args, **kwargs)))
    for reading in step.binds:
        bindings[reading.symbol] = reading.take(results)
    return results


class _SessionCall:
    def __init__(self, step: SessionStep, target: Target, skip_check: SkipCheck) -> None:
        self._step, self._target = step, target
        self._follows_threads = SkipCheck.EXECUTION_AGENT not in skip_check
        self._checks_device = SkipCheck.DEVICE not in skip_check
        self._session = Session(step.model, target, torch.get_num_threads())
        self._symbols = symbols_in(feed.content for feed in step.feeds)
        self._feeds: dict[tuple[Number, ...], list[torch.Tensor]] = {}

    def __call__(self, slots: list[Any], bindings: Bindings) -> list[torch.Tensor]:
        if self._follows_threads and self._session.threads != torch.get_num_threads():
            self._session = Session(self._step.model, self._target, torch.get_num_threads())
        tensors = [slots[index] for index in self._step.reads]
        if self._checks_device:
            self._check_device(tensors)
        return self._session.run(tensors + self._feeds_for(bindings))

    def _check_device(self, tensors: list[torch.Tensor]) -> None:
        device = self._target.device
        for tensor in tensors:
            if tensor.device != device:
                raise RuntimeError(f"this graph was exported for {device}, but was given a tensor on {tensor.device}")

    def _feeds_for(self, bindings: Bindings) -> list[torch.Tensor]:
        key = tuple([bindings[symbol] for symbol in self._symbols])
        feeds = self._feeds.get(key)
        if feeds is None:
            if len(self._feeds) >= _REMEMBERED_SHAPES:
                self._feeds.clear()
            value_of = functools.partial(evaluate, bindings=bindings)
            feeds = self._feeds[key] = [
                torch.tensor(map_arguments(value_of, feed.content), dtype=feed.dtype, device="cpu")
                for feed in self._step.feeds
            ]
        return feeds
