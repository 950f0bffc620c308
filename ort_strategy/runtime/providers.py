"""How a session is set up for the device that its tensors are on."""

import functools
from collections.abc import Callable
from typing import Any

import onnx.parser
import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.runtime import distributions
from ort_strategy.runtime.interop import Interop
from ort_strategy.runtime.native import installed_library
from ort_strategy.runtime.ort import bindings, onnxruntime

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

FATAL_ONLY = 4  # Failures reach the user as exceptions, so ONNX Runtime need not print them as well.


def trial_model() -> bytes:
    """The smallest model that does any work."""
    text = '<ir_version: 9, opset_import: ["": 20]> trial (float[1] x) => (float[1] y) { y = Neg(x) }'
    return onnx.parser.parse_model(text).SerializeToString()


class Provider:
    """The CPU provider."""

    name = CPU

    def __init__(self) -> None:
        self.options: dict[str, str] = {}
        self.memory = bindings.OrtDevice(bindings.OrtDevice.cpu(), bindings.OrtDevice.default_memory(), 0)
        self.run_options = onnxruntime.RunOptions()
        self.run_options.log_severity_level = FATAL_ONLY

    def load(self, model: bytes, options: onnxruntime.SessionOptions) -> Any:
        """ONNX Runtime's inner session. The public one would quietly retry on the CPU after a failure."""
        session = bindings.InferenceSession(options, model, False, False)
        session.initialize_session([self.name], [self.options], set())
        return session

    def ordered(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, made to take its turn with torch's work."""
        return call


class CudaProvider(Provider):
    """The CUDA provider, on torch's memory and in step with torch's current stream."""

    name = CUDA

    def __init__(self, index: int, tf32: bool) -> None:
        super().__init__()
        self._index, self._interop = index, _interop()
        self.options = {
            "device_id": str(index),
            "use_tf32": str(int(tf32)),
            # The default times every algorithm for every new shape, which no seed reproduces.
            "cudnn_conv_algo_search": "HEURISTIC",
            **self._interop.allocator_options,
        }
        self.memory = bindings.OrtDevice(bindings.OrtDevice.cuda(), bindings.OrtDevice.default_memory(), index)
        # A provider built as a plug-in may work on a stream of its own, so there each run waits for its work to end.
        self._on_default_stream = "cuda-plugin-ep=" not in onnxruntime.get_build_info()
        if self._on_default_stream:
            self.run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def load(self, model: bytes, options: onnxruntime.SessionOptions) -> Any:
        # An operator that would be moved to the host is refused instead, and so stays in torch.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return self.ordered(super().load)(model, options)

    def ordered(self, call: Callable[..., Any]) -> Callable[..., Any]:
        index, interop, on_default_stream = self._index, self._interop, self._on_default_stream

        def in_turn(*arguments: Any) -> Any:
            # The allocator uses the current device, and ONNX Runtime would leave it changed.
            with torch.cuda.device(index), interop.in_turn(index, on_default_stream):
                return call(*arguments)

        return in_turn


@functools.cache
def cuda_obstacle(index: int) -> str | None:
    """Why the CUDA provider cannot serve this GPU, with the cure."""
    if torch.version.hip:
        return "ONNX Runtime has no provider for ROCm tensors. Train with plain PyTorch on this GPU"
    if CUDA not in onnxruntime.get_available_providers():
        command = distributions.switch_command("onnxruntime-gpu", distributions.installed())
        return f"this ONNX Runtime has no CUDA provider. Run: {command}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    try:
        CudaProvider(index, tf32=False).load(trial_model(), options)
    except UnsupportedError as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Its exceptions have no common base.
        return (
            f"the CUDA provider of ONNX Runtime {onnxruntime.__version__} does not start. Install an onnxruntime-gpu "
            f"built for CUDA {torch.version.cuda}, as torch is. It said: {' '.join(str(error).split())}"
        )
    return None


@functools.cache
def _interop() -> Interop:
    extension = installed_library("cuda_interop")
    if extension is None:
        raise UnsupportedError(
            "the CUDA extension was not built. On Linux, install GCC 11+ or Clang 14+ and reinstall ort-strategy"
        )
    return Interop(extension)
