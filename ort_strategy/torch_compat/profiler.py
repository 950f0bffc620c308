"""torch's legacy profiler. It leaves Kineto alone, so a scheduled profile that is warming up goes on."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.autograd import _profiler_enabled

from ort_strategy.torch_compat.names import first_of

_start = first_of(torch.autograd, "_enable_profiler_legacy")
_stop = first_of(torch.autograd, "_disable_profiler_legacy")
_record = first_of(torch.autograd, "_enable_record_function")


class OperatorCall(NamedTuple):
    name: str
    shapes: list[list[int]]
    flops: int
    """If the profiler knows them."""
    has_gradient: bool
    callers: tuple[str, ...]


def is_free() -> bool:
    return None not in (_start, _stop, _record) and not _profiler_enabled()


@contextlib.contextmanager
def operator_calls() -> Iterator[list[OperatorCall]]:
    """Gives a list, which is filled when the block ends."""
    calls: list[OperatorCall] = []
    # It records shapes and FLOPs, and no memory, stacks or modules.
    _start(ProfilerConfig(ProfilerState.CPU, True, False, False, True, False, _ExperimentalConfig()))
    try:
        yield calls
    finally:
        threads = _stop()
    for events in threads:
        open_calls: dict[Any, str] = {}
        for event in events:
            if event.kind() == "pop":
                open_calls.pop(event.handle(), None)
            elif event.kind() == "push":
                name, callers = event.name(), tuple(open_calls.values())
                calls.append(OperatorCall(name, event.shapes(), event.flops(), event.sequence_nr() >= 0, callers))
                open_calls[event.handle()] = name


@contextlib.contextmanager
def paused() -> Iterator[None]:
    _record(False)
    try:
        yield
    finally:
        _record(True)
