"""ONNX Runtime itself, imported and set up the way this package needs. Import it from here only."""

import functools
import os

# The wheels upload usage data unless told otherwise, and read this once, at import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi import _pybind_state as bindings

__all__ = ["bindings", "onnxruntime", "share_arena"]


@functools.cache
def share_arena() -> None:
    """Register one CPU arena for every session that asks for it. With one each, memory grows with their number."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    try:
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))
    except RuntimeError as error:
        if "already been registered" not in str(error):
            raise
