"""ONNX Runtime itself, imported and set up the way this package needs. Import it from here only."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator

from ort_strategy.errors import ORTWarning
from ort_strategy.runtime import distributions

__all__ = ["IS_TRAINING_BUILD", "bindings", "onnxruntime", "share_arena"]


@contextlib.contextmanager
def _without_old_front_end() -> Iterator[None]:
    """The training build imports its own ORTModule if it can, and that replaces `torch.manual_seed`."""
    name = "onnxruntime.training"
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]


@contextlib.contextmanager
def _naming_the_cure() -> Iterator[None]:
    present = distributions.installed()
    clash, cure = distributions.clash(present), f"Run: {distributions.repair_command(present)}"
    try:
        yield
    except Exception as error:  # Files of two releases can fail in any way.
        raise ImportError(f"ONNX Runtime does not load: {error}. {clash + ' ' if clash else ''}{cure}") from error
    if clash:
        warnings.warn(f"{clash} {cure}", ORTWarning, stacklevel=1)


# The wheels upload usage data unless told otherwise, and read this once, at import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

with _naming_the_cure(), _without_old_front_end():
    import onnxruntime
    from onnxruntime.capi import _pybind_state as bindings

IS_TRAINING_BUILD = hasattr(bindings, "TrainingAgent")
"""Whether this is `onnxruntime-training[-cpu]`, which has gradient kernels and ends at 1.19.2."""


_ARENA = {
    # Free blocks merge only within a region. Pages cost nothing until they are written, so the first can be large.
    "initial_chunk_size_bytes": 512 * 2**20,
    # By default a block may be up to twice what was asked for, and the rest of it serves nobody.
    "max_dead_bytes_per_chunk": 1,
}


@functools.cache
def share_arena() -> None:
    """Register one CPU arena for every session that asks for it. With one each, memory grows with their number."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    try:
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(_ARENA))
    except RuntimeError as error:
        if "already been registered" not in str(error):
            raise
