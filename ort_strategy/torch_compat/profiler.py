"""torch's legacy profiler. It leaves Kineto alone, so a scheduled profile that is warming up goes on."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.autograd import _profiler_enabled

from ort_strategy.torch_compat.names import around, first_of
from ort_strategy.torch_compat.private import callback_handler

_start = first_of(torch.autograd, "_enable_profiler_legacy")
_stop = first_of(torch.autograd, "_disable_profiler_legacy")
_record = first_of(torch.autograd, "_enable_record_function")

# The profiler does not record layouts, but a kernel asks a sparse tensor for these.
_PARTS_OF_SPARSE = ("aten::_nnz", "aten::_indices", "aten::_values", "aten::crow_indices", "aten::ccol_indices")


class OperatorCall(NamedTuple):
    name: str
    shapes: list[list[int]]
    flops: int
    """If the profiler knows them."""
    has_gradient: bool
    is_sparse: bool
    callers: tuple[str, ...]


def is_free() -> bool:
    return None not in (_start, _stop, _record) and not _profiler_enabled()


class Recording:
    """The operators that this thread calls within a `with` block. It gives way to a profiler that starts there."""

    _lock = threading.Lock()
    _by_thread: ClassVar[dict[int, "Recording"]] = {}
    _patches = contextlib.ExitStack()

    def __init__(self) -> None:
        self.calls: list[OperatorCall] = []
        self.is_complete = True

    def __enter__(self) -> None:
        with self._lock:
            if not self._by_thread:
                self._patches.enter_context(around(torch.autograd.profiler, "_enable_profiler", self._give_way))
            self._by_thread[threading.get_ident()] = self
        # It records shapes and FLOPs, and no memory, stacks or modules.
        _start(ProfilerConfig(ProfilerState.CPU, True, False, False, True, False, _ExperimentalConfig()))

    def __exit__(self, *_: object) -> None:
        if self.is_running:
            with self._lock:
                del self._by_thread[threading.get_ident()]
                if not self._by_thread:
                    self._patches.close()
            for events in _stop():
                self._read(events)

    @property
    def is_running(self) -> bool:
        return self._by_thread.get(threading.get_ident()) is self

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Leaves the profiler free for another recording."""
        was_running = self.is_running
        self.__exit__()
        try:
            yield
        finally:
            if was_running and is_free():
                self.__enter__()
            elif was_running:
                self.is_complete = False

    @contextlib.contextmanager
    def without_tracing(self) -> Iterator[None]:
        """Leaves out what a `torch.compile` does to compile. That is no work, and its sizes cannot be recorded."""

        def start(_: object) -> None:
            if self.is_running:
                _record(False)

        def end(_: object) -> None:
            if self.is_running:
                _record(True)

        callback_handler.register_start_callback(start)
        callback_handler.register_end_callback(end)
        try:
            yield
        finally:
            callback_handler.remove_start_callback(start)
            callback_handler.remove_end_callback(end)

    @classmethod
    def _give_way(cls, enable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if recording := cls._by_thread.get(threading.get_ident()):
            recording.is_complete = False
            recording.__exit__()
        enable(*args, **kwargs)

    def _read(self, events: Iterable[Any]) -> None:
        calls, open_calls = self.calls, dict[Any, int]()
        for event in events:
            if event.kind() == "pop":
                open_calls.pop(event.handle(), None)
            elif event.kind() == "push":
                name, callers = event.name(), tuple(calls[position].name for position in open_calls.values())
                for position in open_calls.values() if name in _PARTS_OF_SPARSE else ():
                    calls[position] = calls[position]._replace(is_sparse=True)
                open_calls[event.handle()] = len(calls)
                calls.append(
                    OperatorCall(name, event.shapes(), event.flops(), event.sequence_nr() >= 0, False, callers)
                )


@contextlib.contextmanager
def paused() -> Iterator[None]:
    _record(False)
    try:
        yield
    finally:
        _record(True)
