"""Tells what a step does inside the calls of its models, which their own samples count, from what it does between."""

import contextlib
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ort_strategy.diagnostics.profiling import active_sample, count_calls
from ort_strategy.diagnostics.statistics import CallKey, Statistics, Step
from ort_strategy.torch_compat.private import current_graph_task_id, next_sequence_number
from ort_strategy.torch_compat.profiler import OperatorCall, Recording


class Call(NamedTuple):
    nodes: range
    """The sequence numbers of autograd's nodes that it made."""
    model: Statistics
    key: CallKey | None


recent_calls = deque[Call](maxlen=4096)

_active_step: ContextVar[tuple[Step, Recording] | None] = ContextVar("active_step", default=None)


@contextlib.contextmanager
def profiled_step(model: Statistics) -> Iterator[Step]:
    """It is marked as profiled when the block ends, unless something else has needed the profiler."""
    step, recording = Step({model}), Recording()
    with contextlib.ExitStack() as stack:
        stack.callback(_active_step.reset, _active_step.set((step, recording)))
        stack.callback(active_sample.reset, active_sample.set(step.between_calls))
        with recording, recording.without_tracing():
            yield step
    if recording.is_complete:
        count_calls(list(filter(_is_forward, recording.calls)), step.between_calls)
        step.is_profiled = True


@contextlib.contextmanager
def as_call_of(model: Statistics, key: CallKey | None) -> Iterator[None]:
    first_node, active = next_sequence_number(), _active_step.get()
    if active is None:
        yield
    else:
        with _apart_from(*active, key):
            yield
    if nodes := range(first_node, next_sequence_number()):
        recent_calls.append(Call(nodes, model, key))
        if active and key and key[1]:
            active[0].models.add(model)


@contextlib.contextmanager
def _apart_from(step: Step, recording: Recording, key: CallKey | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_active_step.reset, _active_step.set(None))
        stack.callback(active_sample.reset, active_sample.set(None))
        if current_graph_task_id() == -1:  # Autograd would put the profiler's old state back.
            step.calls[key] += 1
            stack.enter_context(recording.suspended())
        yield


def _is_forward(call: OperatorCall) -> bool:
    """A step may run its own backward, which forward's count includes, and its own optimizer."""
    is_update = not call.has_gradient and any(name.startswith("Optimizer.step") for name in call.callers)
    return not is_update and not any(name.startswith("autograd::engine") for name in call.callers)
