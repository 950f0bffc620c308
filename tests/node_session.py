"""Runs a model of native nodes. As a script it does so for another process, and needs only ONNX Runtime and NumPy."""

import ctypes
import pickle
import sys
from types import ModuleType
from typing import Any


def run_model(onnxruntime: ModuleType, library: str, model: bytes, feeds: dict[str, Any], threads: int) -> list[Any]:
    ctypes.CDLL(library)  # It stays loaded, as in the package.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # An arena would hide an overrun from the sanitizer.
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)


def serve() -> None:
    """Answers each pickled request on its input with the results, or with the message of the error."""
    import onnxruntime

    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = run_model(onnxruntime, *request)
        except Exception as error:
            answer = str(error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
