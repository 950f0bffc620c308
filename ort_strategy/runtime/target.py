"""What a graph is compiled for."""

from dataclasses import dataclass

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.runtime.native import KernelLibrary, kernel_library
from ort_strategy.runtime.ort import onnxruntime

HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Target:
    """Everything outside a graph that decides where its operators run."""

    device: torch.device
    provider: str
    ort_version: str
    kernels: KernelLibrary | None

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        if device.type != "cpu":
            raise UnsupportedError(f"ONNX Runtime has no provider for {device.type} tensors")
        return cls(device, "CPUExecutionProvider", onnxruntime.__version__, kernel_library())

    def has_kernels_for(self, x: torch.Tensor) -> bool:
        """Whether the native kernels, which compute in float32, can take `x`."""
        return self.kernels is not None and x.device == self.device and self.computing_dtype(x.dtype) == torch.float32

    def computing_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that stands for `dtype` inside a session. The CPU provider has next to no half arithmetic."""
        return torch.float32 if dtype in HALF_DTYPES else dtype
