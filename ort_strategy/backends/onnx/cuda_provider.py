"""ONNX Runtime's own CUDA provider, on torch's memory and in step with torch's current stream."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.backends.onnx.interop import Interop
from ort_strategy.errors import UnsupportedError
from ort_strategy.runtime import distributions
from ort_strategy.runtime.native import installed_library
from ort_strategy.runtime.ort import bindings, onnxruntime
from ort_strategy.runtime.providers import Prepared, Provider, trial_model
from ort_strategy.runtime.session import Session

CUDA = "CUDAExecutionProvider"

# A provider built as a plug-in may work on a stream of its own, so there each run waits for its work to end.
_ON_DEFAULT_STREAM = "cuda-plugin-ep=" not in onnxruntime.get_build_info()


@dataclass(frozen=True)
class CudaProvider(Provider):
    index: int
    tf32: bool
    deterministic: bool

    most_elements = 2**31 - 1  # Its kernels count them in 32 bits.

    @classmethod
    def as_torch_is_set(cls, index: int) -> "CudaProvider":
        """Dynamo exports again when torch's setting for products, or for determinism, changes."""
        # ONNX Runtime has one switch for both.
        convolutions = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        tf32 = torch.backends.cuda.matmul.fp32_precision == convolutions == "tf32"
        return cls(index, tf32, torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)

    @property
    def options(self) -> dict[str, str]:
        return {
            "device_id": str(self.index),
            "use_tf32": str(int(self.tf32)),
            # The default times every algorithm for every new shape, which no seed reproduces.
            "cudnn_conv_algo_search": "HEURISTIC",
            **_interop().allocator_options,
        }

    def obstacle(self) -> str | None:
        return _obstacle(self)

    def configure(self, model: Prepared, options: onnxruntime.SessionOptions) -> None:
        options.intra_op_num_threads = 1
        options.use_deterministic_compute = self.deterministic
        # An operator that would be moved to the host is refused instead, and so stays in torch.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")

    def initialise(self, session: Any) -> None:
        self._in_turn(session.initialize_session, [CUDA], [self.options], set())

    def memory(self) -> Any:
        return bindings.OrtDevice(bindings.OrtDevice.cuda(), bindings.OrtDevice.default_memory(), self.index)

    def runner(self, session: Any, options: onnxruntime.RunOptions) -> Callable[..., Any]:
        if _ON_DEFAULT_STREAM:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return functools.partial(self._in_turn, session.run_with_ortvaluevector)

    def _in_turn(self, call: Callable[..., Any], *arguments: Any) -> Any:
        # The allocator uses the current device, and ONNX Runtime would leave it changed.
        with torch.cuda.device(self.index), _interop().in_turn(self.index, _ON_DEFAULT_STREAM):
            return call(*arguments)


@functools.cache
def _obstacle(provider: CudaProvider) -> str | None:
    if CUDA not in onnxruntime.get_available_providers():
        command = distributions.switch_command("onnxruntime-gpu", distributions.installed())
        return f"this ONNX Runtime has no CUDA provider for stock operators. Run: {command}"
    try:
        _interop()
    except UnsupportedError as error:
        return str(error)
    try:
        Session(Prepared(trial_model()), provider)
    except UnsupportedError as error:
        return (
            f"the CUDA provider of ONNX Runtime {onnxruntime.__version__} does not start. Install an onnxruntime-gpu "
            f"built for CUDA {torch.version.cuda}, as torch is. {' '.join(str(error).split())}"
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
