"""One ONNX model, run on torch's memory."""

import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.runtime.arena import USE_SHARED_ARENA, share_arena
from ort_strategy.runtime.exchange import OrtValue, to_ort, to_torch
from ort_strategy.runtime.ort import bindings, onnxruntime
from ort_strategy.runtime.providers import FATAL_ONLY, Prepared, Provider

_live: "weakref.WeakSet[Session]" = weakref.WeakSet()


class RunError(RuntimeError):
    """An operator failed inside ONNX Runtime."""


class AllocationError(RuntimeError):
    """A kernel was refused memory."""

    def __init__(self, cause: str) -> None:
        # Batch-size finders look for these words.
        super().__init__(f"DefaultCPUAllocator: can't allocate memory: {cause}")
        self.cause = cause


class Session:
    """Outputs come from ONNX Runtime's allocator, and return to it when torch lets go of them."""

    def __init__(self, model: Prepared, provider: Provider) -> None:
        """Raises `UnsupportedError` if ONNX Runtime refuses the model."""
        self.threads = model.threads
        flushing = _denormals_are_flushed()
        try:
            provider.configure(model, options := _options())
            self._session = bindings.InferenceSession(options, model.serialised, False, False)
            provider.initialise(self._session)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Its exceptions have no common base.
            raise UnsupportedError(f"ONNX Runtime refuses it: {_gist(error)}") from error
        finally:
            # The first session of a process resets this for the calling thread.
            if _denormals_are_flushed() != flushing:
                torch.set_flush_denormal(flushing)
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = FATAL_ONLY
        self._run = provider.runner(self._session, self._run_options)
        self._inputs = [argument.name for argument in self._session.inputs_meta]
        self._outputs = [argument.name for argument in self._session.outputs_meta]
        self._devices = [provider.memory()] * len(self._outputs)
        _live.add(self)

    def run(self, tensors: Sequence[torch.Tensor], more: Iterable[OrtValue] = ()) -> list[torch.Tensor]:
        """The model's inputs are `tensors`, and then `more`."""
        feeds, fetches = bindings.OrtValueVector(), bindings.OrtValueVector()
        append = feeds.push_back
        for value in (*to_ort(tensors), *more):
            append(value)
        try:
            self._run(self._run_options, self._inputs, feeds, self._outputs, fetches, self._devices)
        except Exception as error:
            raise _as_torch_would_raise(error) from None
        return to_torch(fetches)


def _options() -> onnxruntime.SessionOptions:
    share_arena()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # The graph arrives fused and ordered for memory, and several of ONNX Runtime's own rewrites change results.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # A pattern keeps one large block for every shape seen.
    options.enable_mem_pattern = False
    options.add_session_config_entry(*USE_SHARED_ARENA)
    # Weights are inputs, so there is nothing to pack.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def _denormals_are_flushed(smallest: float = 5e-324) -> bool:
    return smallest * 2 == 0


def _gist(error: Exception) -> str:
    return str(error).rpartition("Status Message: ")[2].rpartition("[ONNXRuntimeError] : ")[2].strip()


def _as_torch_would_raise(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):
        return error
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("Failed to allocate", "bad_alloc")):
        return AllocationError(_gist(error))
    return RunError(_gist(error))


def _keep_inherited_sessions() -> None:
    """A forked child has none of its parent's worker threads, and would wait for them if it closed a session."""
    for session in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)
