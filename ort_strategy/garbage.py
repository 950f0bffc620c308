"""An export makes millions of objects. Python's collector would walk all of the process's several times over."""

import contextlib
import ctypes
import gc
import sys
import threading
import time
from collections.abc import Iterator

_THRESHOLDS = 20_000, 1_000_000, 1_000_000
_FROZEN_BY_PYTHON = 1_000  # 3.12 starts with a few hundred. Any `gc.freeze()` takes far more.
_WORTH_A_TRIM = 3.0  # Seconds of exporting.

_postponing = threading.Lock()


@contextlib.contextmanager
def collections_postponed() -> Iterator[None]:
    """All but those of the youngest objects, until the end of the outermost such block."""
    if not (gc.isenabled() and _postponing.acquire(blocking=False)):
        yield
        return
    thresholds, start = gc.get_threshold(), time.perf_counter()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        _postponing.release()
    gc.collect(generation=1)
    if time.perf_counter() - start > _WORTH_A_TRIM:
        release_free_pages()


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For a block, such as an import, whose objects will stay. They become old without ever being walked."""
    if not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # The user has taken charge.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def release_free_pages() -> None:
    """glibc keeps them for its own later use, but sessions allocate elsewhere."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
