"""Telling the user that a pause is an export."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from ort_strategy.diagnostics.statistics import Statistics, active_statistics
from ort_strategy.torch_compat.private import CallbackArgs, callback_handler

MOMENT = 2.0
"""Seconds that an export may take without a word."""

Speaker = Callable[[str], None]

_speakers: WeakKeyDictionary[Statistics, Speaker] = WeakKeyDictionary()
_conversion = contextlib.ExitStack()  # Dynamo converts one frame at a time.


def announce_exports(statistics: Statistics, say: Speaker | None) -> None:
    """Have `say` told of each slow export that is charged to `statistics`, while it runs. `None` stops that."""
    if say is None:
        _speakers.pop(statistics, None)
        return
    _speakers[statistics] = say
    if _start_conversion not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_start_conversion)
        callback_handler.register_end_callback(_end_conversion)


@contextlib.contextmanager
def announced(statistics: Statistics, what: str) -> Iterator[None]:
    """If this block takes more than a moment, have whoever speaks for `statistics` say that it exports `what`."""
    if (say := _speakers.get(statistics)) is None:
        yield
        return
    start, done = time.perf_counter(), threading.Event()

    def speak() -> None:
        if not done.wait(MOMENT):
            say(f"Exporting {what} to ONNX Runtime; later steps reuse it...")
            done.wait()
            say(f"Exported in {time.perf_counter() - start:.1f} s.")

    speaker = threading.Thread(target=speak, daemon=True)
    speaker.start()
    try:
        yield
    finally:
        done.set()
        speaker.join()


def _start_conversion(_: CallbackArgs) -> None:
    _conversion.enter_context(announced(active_statistics.get(), "a graph"))


def _end_conversion(_: CallbackArgs) -> None:
    _conversion.close()
