"""Runs a plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ort_strategy.ir.graph import map_arguments
from ort_strategy.options import SkipCheck
from ort_strategy.runtime import pages
from ort_strategy.runtime.exchange import OrtValue, to_ort
from ort_strategy.runtime.plan import Plan, SessionStep
from ort_strategy.runtime.script import as_function
from ort_strategy.runtime.session import Session
from ort_strategy.runtime.sizes import Bindings, Number, evaluate, symbols_in
from ort_strategy.runtime.target import Target

_REMEMBERED_SHAPES = 256


class Executor:
    """A plan with its sessions loaded. Several threads may run it at once."""

    run: Callable[[list[Any], Bindings], list[Any]]
    """Empties the list of arguments, so that each can be freed after its last use. May add to the bindings."""

    def __init__(self, plan: Plan, skip_check: SkipCheck = SkipCheck.NONE, *, before_backward: bool = False) -> None:
        """Raises `UnsupportedError` if ONNX Runtime refuses one of the plan's models."""
        self.plan = plan
        self.sessions = sum(isinstance(step, SessionStep) for step in plan.steps)
        self.run = as_function(plan, lambda step: _SessionCall(step, plan.target, skip_check, before_backward).run)


class _SessionCall:
    def __init__(self, step: SessionStep, target: Target, skip_check: SkipCheck, returns_pages: bool) -> None:
        self._step, self._target, self._returns_pages = step, target, returns_pages
        self._follows_threads = SkipCheck.EXECUTION_AGENT not in skip_check
        self._checks_device = SkipCheck.DEVICE not in skip_check
        self._session = Session(step.model, target, torch.get_num_threads())
        self._symbols = symbols_in(feed.content for feed in step.feeds)
        # For the values of those symbols: the feeds, and the position of an outsized result.
        self._known: dict[tuple[Number, ...], tuple[list[OrtValue], int | None]] = {}

    def run(self, tensors: Sequence[torch.Tensor], bindings: Bindings) -> list[torch.Tensor]:
        if self._follows_threads and self._session.threads != torch.get_num_threads():
            self._session = Session(self._step.model, self._target, torch.get_num_threads())
        device = self._target.device
        for tensor in tensors if self._checks_device else ():
            if tensor.device != device:
                raise RuntimeError(f"this graph was exported for {device}, but was given a tensor on {tensor.device}")
        sizes = tuple(map(bindings.__getitem__, self._symbols))
        if (known := self._known.get(sizes)) is None:
            if len(self._known) >= _REMEMBERED_SHAPES:
                self._known.clear()
            feeds = self._make_feeds(bindings)
            results = self._session.run(tensors, feeds)
            outsized = pages.outsized(results) if self._returns_pages else None
            self._known[sizes] = feeds, outsized
        else:
            feeds, outsized = known
            results = self._session.run(tensors, feeds)
        if outsized is not None:
            results[outsized] = pages.with_pages_returned(results[outsized])
        return results

    def _make_feeds(self, bindings: Bindings) -> list[OrtValue]:
        value_of = functools.partial(evaluate, bindings=bindings)
        tensors = [
            torch.tensor(map_arguments(value_of, feed.content), dtype=feed.dtype, device="cpu")
            for feed in self._step.feeds
        ]
        return list(to_ort(tensors))
