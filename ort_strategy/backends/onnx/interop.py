"""The Python side of csrc/cuda/interop: torch's CUDA allocator and streams, in the form that ONNX Runtime can use."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.support import TORCH_CURE


class Interop:
    """The extension, connected to a library of torch's that is already loaded."""

    def __init__(self, extension: Path, torch_library: str = "libtorch_cuda.so") -> None:
        self._library = library = ctypes.CDLL(str(extension))
        for name in ("connect", "follow_torch", "precede_torch", "wait_for_torch"):
            getattr(library, f"ort_strategy_cuda_{name}").restype = ctypes.c_char_p
        library.ort_strategy_cuda_take_refused_bytes.restype = ctypes.c_size_t
        if failure := library.ort_strategy_cuda_connect(torch_library.encode()):
            raise UnsupportedError(f"torch cannot share its CUDA memory: {failure.decode()}. {TORCH_CURE}")

    @property
    def allocator_options(self) -> dict[str, str]:
        """The provider options that make ONNX Runtime allocate from torch's cache."""
        return {
            "gpu_external_alloc": _address(self._library.ort_strategy_cuda_allocate),
            "gpu_external_free": _address(self._library.ort_strategy_cuda_release),
        }

    @contextlib.contextmanager
    def in_turn(self, device: int, on_default_stream: bool) -> Iterator[None]:
        """ONNX Runtime's work in this block comes after what is on torch's current stream, and before what follows.

        Work on any other stream than the default one must be over when the block ends.
        """
        library = self._library
        wait = library.ort_strategy_cuda_follow_torch if on_default_stream else library.ort_strategy_cuda_wait_for_torch
        _check(wait(device))
        library.ort_strategy_cuda_take_refused_bytes()
        try:
            yield
        except Exception:
            if refused := library.ort_strategy_cuda_take_refused_bytes():
                # Batch-size finders look for these words.
                message = (
                    f"CUDA out of memory. ONNX Runtime tried to allocate {refused / 2**20:.2f} MiB on GPU {device}."
                )
                raise torch.OutOfMemoryError(message) from None
            raise
        finally:
            if on_default_stream:
                _check(library.ort_strategy_cuda_precede_torch(device))


def _address(function: Any) -> str:
    return str(ctypes.cast(function, ctypes.c_void_p).value)


def _check(failure: bytes | None) -> None:
    if failure:
        raise RuntimeError(f"CUDA error: {failure.decode()}")
