"""torch's legacy profiler. It leaves Kineto alone, so a scheduled profile that is warming up goes on."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.autograd import _profiler_enabled

from ort_strategy.torch_compat.names import around, first_of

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


class Recording:
    """The operators that this thread calls within a `with` block. It gives way to a profiler that starts there."""

    def __init__(self) -> None:
        self.calls: list[OperatorCall] = []
        self.is_complete = True
        self._thread: int | None = None
        self._patch = around(torch.autograd.profiler, "_enable_profiler", self._give_way)

    def __enter__(self) -> None:
        self._patch.__enter__()
        # It records shapes and FLOPs, and no memory, stacks or modules.
        _start(ProfilerConfig(ProfilerState.CPU, True, False, False, True, False, _ExperimentalConfig()))
        self._thread = threading.get_ident()

    def __exit__(self, *exception: Any) -> None:
        self._patch.__exit__(*exception)
        if self._thread is not None:
            self._end()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Leaves the profiler free for another recording."""
        if self._thread != threading.get_ident():
            yield
            return
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.is_complete &= is_free()
            if self.is_complete:
                self.__enter__()

    def _give_way(self, enable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._thread == threading.get_ident():
            self.is_complete = False
            self._end()
        enable(*args, **kwargs)

    def _end(self) -> None:
        self._thread = None
        for events in _stop():
            open_calls: dict[Any, str] = {}
            for event in events:
                if event.kind() == "pop":
                    open_calls.pop(event.handle(), None)
                elif event.kind() == "push":
                    name, callers, has_gradient = event.name(), tuple(open_calls.values()), event.sequence_nr() >= 0
                    self.calls.append(OperatorCall(name, event.shapes(), event.flops(), has_gradient, callers))
                    open_calls[event.handle()] = name


@contextlib.contextmanager
def paused() -> Iterator[None]:
    _record(False)
    try:
        yield
    finally:
        _record(True)
