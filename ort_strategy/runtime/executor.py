"""Runs a plan."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ort_strategy.ir.graph import leaves, map_arguments
from ort_strategy.options import SkipCheck
from ort_strategy.runtime.exchange import OrtValue, to_ort
from ort_strategy.runtime.plan import Plan, SessionStep, Slot, TorchStep
from ort_strategy.runtime.session import Session
from ort_strategy.runtime.sizes import Bindings, Number, evaluate, symbols_in
from ort_strategy.runtime.target import Target

_REMEMBERED_SHAPES = 256


def _lstm_layer(*args: Any) -> Any:
    """oneDNN returns what its backward needs only while gradients are on, and they are off while a plan runs."""
    with torch.enable_grad():
        return torch.ops.aten.mkldnn_rnn_layer(*[x.detach() if isinstance(x, torch.Tensor) else x for x in args])


_CALLERS: dict[Any, Callable[..., Any]] = {
    # Most torch steps are these views at the edge of a session, and torch's own bindings call them in half the time.
    torch.ops.aten.as_strided.default: torch.as_strided,
    torch.ops.aten.permute.default: torch.permute,
    torch.ops.aten.mkldnn_rnn_layer.default: _lstm_layer,
}


class Executor:
    """A plan with its sessions loaded. Several threads may call it at once."""

    def __init__(self, plan: Plan, skip_check: SkipCheck = SkipCheck.NONE) -> None:
        """Raises `UnsupportedError` if ONNX Runtime refuses one of the plan's models."""
        self.plan = plan
        self.sessions = sum(isinstance(step, SessionStep) for step in plan.steps)
        self._calls = [
            _SessionCall(step, plan.target, skip_check) if isinstance(step, SessionStep) else _TorchCall(step)
            for step in plan.steps
        ]
        self._outputs = _reader(list(plan.outputs))

    def __call__(self, arguments: list[Any], bindings: Bindings) -> list[Any]:
        """Takes over `arguments`, so that each can be freed after its last use. May add to `bindings`."""
        slots = arguments
        slots.extend([None] * (self.plan.slots - len(slots)))
        for index in self.plan.unused_arguments:
            slots[index] = None
        for step, call in zip(self.plan.steps, self._calls, strict=True):
            for index, result in zip(step.writes, call(slots, bindings), strict=True):
                slots[index] = result
            for index in step.releases:
                slots[index] = None
        return self._outputs(slots, bindings)


def _reader(item: Any) -> Callable[[list[Any], Bindings], Any]:
    """A function that gives `item` with its slots and sizes filled in. Its structure is walked now, and only once."""
    if isinstance(item, Slot):
        index = item.index
        return lambda slots, _: slots[index]
    if isinstance(item, sympy.Basic):
        return lambda _, bindings: evaluate(item, bindings)
    if not any(isinstance(leaf, Slot | sympy.Basic) for leaf in leaves(item)):
        return lambda *_: item
    if isinstance(item, dict):
        values = _reader(list(item.values()))
        return lambda slots, bindings: dict(zip(item, values(slots, bindings), strict=True))
    parts, kind = [_reader(part) for part in item], list if isinstance(item, list) else tuple
    return lambda slots, bindings: kind([part(slots, bindings) for part in parts])


class _TorchCall:
    def __init__(self, step: TorchStep) -> None:
        self._function = _CALLERS.get(step.op, step.op)
        self._args, self._kwargs, self._binds = _reader(step.args), _reader(step.kwargs), step.binds

    def __call__(self, slots: list[Any], bindings: Bindings) -> list[Any]:
        result = self._function(*self._args(slots, bindings), **self._kwargs(slots, bindings))
        results = [result] if isinstance(result, torch.Tensor) else list(leaves(result))
        for reading in self._binds:
            bindings[reading.symbol] = reading.take(results)
        return results


class _SessionCall:
    def __init__(self, step: SessionStep, target: Target, skip_check: SkipCheck) -> None:
        self._step, self._target = step, target
        self._follows_threads = SkipCheck.EXECUTION_AGENT not in skip_check
        self._checks_device = SkipCheck.DEVICE not in skip_check
        self._session = Session(step.model, target, torch.get_num_threads())
        self._symbols = symbols_in(feed.content for feed in step.feeds)
        self._feeds: dict[tuple[Number, ...], list[OrtValue]] = {}

    def __call__(self, slots: list[Any], bindings: Bindings) -> list[torch.Tensor]:
        if self._follows_threads and self._session.threads != torch.get_num_threads():
            self._session = Session(self._step.model, self._target, torch.get_num_threads())
        tensors = [slots[index] for index in self._step.reads]
        if self._checks_device:
            self._check_device(tensors)
        return self._session.run(to_ort(tensors) + self._feeds_for(bindings))

    def _check_device(self, tensors: list[torch.Tensor]) -> None:
        device = self._target.device
        for tensor in tensors:
            if tensor.device != device:
                raise RuntimeError(f"this graph was exported for {device}, but was given a tensor on {tensor.device}")

    def _feeds_for(self, bindings: Bindings) -> list[OrtValue]:
        key = tuple([bindings[symbol] for symbol in self._symbols])
        feeds = self._feeds.get(key)
        if feeds is None:
            if len(self._feeds) >= _REMEMBERED_SHAPES:
                self._feeds.clear()
            value_of = functools.partial(evaluate, bindings=bindings)
            tensors = (
                torch.tensor(map_arguments(value_of, feed.content), dtype=feed.dtype, device="cpu")
                for feed in self._step.feeds
            )
            feeds = self._feeds[key] = to_ort(tensors)
        return feeds
