"""ONNX Runtime itself, imported and set up the way this package needs. Import it from here only."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

from ort_strategy.errors import ORTWarning
from ort_strategy.runtime import distributions

__all__ = ["IS_TRAINING_BUILD", "bindings", "get_example", "onnxruntime"]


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
    from onnxruntime.datasets import get_example

IS_TRAINING_BUILD = hasattr(bindings, "TrainingAgent")
"""Whether this is `onnxruntime-training[-cpu]`, which has gradient kernels and ends at 1.19.2."""
