"""How a session is set up for the device that its tensors are on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import onnx.parser

from ort_strategy.ir.operators import IR_VERSION, OPSET
from ort_strategy.runtime.ort import bindings, onnxruntime

CPU = "CPUExecutionProvider"

FATAL_ONLY = 4  # Failures reach the user as exceptions, so ONNX Runtime need not print them as well.


def trial_model() -> bytes:
    """The smallest model that does any work."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}]>'
    return onnx.parser.parse_model(header + "trial (float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString()


@dataclass(frozen=True)
class Provider:
    """The CPU provider. Subclasses are plain data too, since plans hold them."""

    most_elements: ClassVar[float] = math.inf
    """In one tensor."""

    def obstacle(self) -> str | None:
        """Why it cannot run in this installation, with the cure."""
        return None

    def configure(self, model: onnx.ModelProto, options: onnxruntime.SessionOptions, threads: int) -> None:
        """Set up `model` and `options` for a session that works on `threads` threads at a time."""
        options.intra_op_num_threads = threads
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
