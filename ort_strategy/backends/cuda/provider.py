"""The Python side of csrc/cuda, the package's own execution provider."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ort_strategy.backends.aten.calls import connect_to_torch
from ort_strategy.errors import UnsupportedError
from ort_strategy.runtime import distributions
from ort_strategy.runtime.native import installed_library
from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.runtime.providers import Prepared, Provider

DOMAIN = "ort_strategy.cuda"
_NAME = "OrtStrategyExecutionProvider"


@dataclass(frozen=True)
class PluginProvider(Provider):
    def obstacle(self) -> str | None:
        try:
            _registered()
        except UnsupportedError as error:
            return str(error)
        return None

    def configure(self, model: Prepared, options: onnxruntime.SessionOptions) -> None:
        library, device = _registered()
        options.intra_op_num_threads = 1
        options.enable_mem_reuse = False  # Each value is a tensor of its own.
        options.register_custom_ops_library(str(library))
        options.add_provider_for_devices([device], {})

    def initialise(self, session: Any) -> None:
        session.initialize_session([], [], set())


@functools.cache
def _registered() -> tuple[Path, Any]:
    if not hasattr(onnxruntime, "register_execution_provider_library"):
        command = distributions.switch_command('"onnxruntime>=1.23"', distributions.installed())
        raise UnsupportedError(f"ONNX Runtime {onnxruntime.__version__} cannot load a provider. Run: {command}")
    if (library := installed_library("cuda_provider")) is None:
        raise UnsupportedError(
            "the CUDA provider was not built. On Linux, install GCC 11+ or Clang 14+ and reinstall ort-strategy"
        )
    connect_to_torch(library)
    onnxruntime.register_execution_provider_library(_NAME, str(library))
    return library, next(device for device in onnxruntime.get_ep_devices() if device.ep_name == _NAME)
