"""Tells what a step does inside the calls of its models, which their own samples count, from what it does between."""

import contextlib
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from ort_strategy.diagnostics.arithmetic import Sample, count_calls
from ort_strategy.diagnostics.statistics import Statistics
from ort_strategy.torch_compat.private import current_graph_task_id, next_sequence_number
from ort_strategy.torch_compat.profiler import OperatorCall, Recording


class Call(NamedTuple):
    nodes: range
    """The sequence numbers of autograd's nodes that it made."""
    model: Statistics


recent_calls = deque[Call](maxlen=4096)


@dataclass
class ProfiledStep:
    recording: Recording = field(default_factory=Recording)
    models: set[Statistics] = field(default_factory=set)
    """Those that it has called with gradients."""

    def sample(self) -> Sample:
        sample = Sample()
        count_calls([call for call in self.recording.calls if _is_forward(call)], sample)
        return sample


active_step: ContextVar[ProfiledStep | None] = ContextVar("active_step", default=None)


@contextlib.contextmanager
def profiled_step() -> Iterator[ProfiledStep]:
    token = active_step.set(step := ProfiledStep())
    try:
        with step.recording:
            yield step
    finally:
        active_step.reset(token)


@contextlib.contextmanager
def as_call_of(model: Statistics) -> Iterator[None]:
    first_node, step = next_sequence_number(), active_step.get()
    if step is None or current_graph_task_id() != -1:  # Autograd would put the profiler's old state back.
        yield
    else:
        with step.recording.suspended():
            yield
    if nodes := range(first_node, next_sequence_number()):
        recent_calls.append(Call(nodes, model))
        if step:
            step.models.add(model)


def _is_forward(call: OperatorCall) -> bool:
    """A step may run its own backward, which forward's count includes, and its own optimizer."""
    is_update = not call.has_gradient and any(name.startswith("Optimizer.step") for name in call.callers)
    return not is_update and not any(name.startswith("autograd::engine") for name in call.callers)
