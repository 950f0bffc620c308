"""How a session is set up for the device that its tensors are on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ort_strategy.runtime.ort import bindings, get_example, onnxruntime

CPU = "CPUExecutionProvider"

FATAL_ONLY = 4  # Failures reach the user as exceptions, so ONNX Runtime need not print them as well.


def trial_model() -> bytes:
    """A small one that comes with ONNX Runtime. It takes one float32 tensor."""
    return Path(get_example("sigmoid.onnx")).read_bytes()


@dataclass(frozen=True)
class Prepared:
    """A serialised model, ready for a session that works on `threads` threads at a time."""

    serialised: bytes
    threads: int = 1
    operators: frozenset[tuple[str, str]] = frozenset()
    """Their domains and names, if the provider has to know."""


@dataclass(frozen=True)
class Provider:
    """The CPU provider. Subclasses are plain data too, since plans hold them."""

    most_elements: ClassVar[float] = math.inf
    """In one tensor."""

    def obstacle(self) -> str | None:
        """Why it cannot run in this installation, with the cure."""
        return None

    def prepare(self, model: bytes, threads: int) -> Prepared:
        """Plans keep the result, so that loading one parses nothing."""
        return Prepared(model, threads)

    def configure(self, model: Prepared, options: onnxruntime.SessionOptions) -> None:
        options.intra_op_num_threads = model.threads
        # Workers that go on spinning would take the cores from torch's.
        options.add_session_config_entry("session.force_spinning_stop", "1")

    def initialise(self, session: Any) -> None:
        """`session` is ONNX Runtime's inner one. The public one would quietly retry on the CPU after a failure."""
        session.initialize_session([CPU], [{}], set())

    def memory(self) -> Any:
        """Where a session leaves its outputs."""
        return bindings.OrtDevice(bindings.OrtDevice.cpu(), bindings.OrtDevice.default_memory(), 0)

    def runner(self, session: Any, options: onnxruntime.RunOptions) -> Callable[..., Any]:
        """The session's `run_with_ortvaluevector`, which will be called with `options`."""
        return session.run_with_ortvaluevector
