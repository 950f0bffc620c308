"""What a graph is compiled for."""

from dataclasses import dataclass

import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.runtime.native import KernelLibrary, kernel_library
from ort_strategy.runtime.ort import IS_TRAINING_BUILD, onnxruntime
from ort_strategy.runtime.providers import CPU, CUDA, cuda_obstacle

HALF_DTYPES = (torch.float16, torch.bfloat16)


class UnsupportedDevice(UnsupportedError):
    """No graph can run on this device. It says what would cure that."""


@dataclass(frozen=True)
class Target:
    """Everything outside a graph that decides where its operators run."""

    device: torch.device
    provider: str
    ort_version: str
    kernels: KernelLibrary | None
    """The native kernels, which are for the CPU alone."""
    training_build: bool = IS_TRAINING_BUILD
    holds_halves: bool = False
    """Whether half-precision values stay so between operators, and are multiplied as they are."""
    tf32: bool = False
    """Whether float32 products may round their operands to TF32."""
    proven: bool = True
    """False where the test suite has never run on the hardware. Each plan is then compared with torch once."""

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        """Raises `UnsupportedDevice`."""
        if device.type == "cpu":
            return cls(device, CPU, onnxruntime.__version__, kernel_library())
        if device.type != "cuda":
            raise UnsupportedDevice(
                f"ONNX Runtime has no provider for {device.type} tensors. Move the model to the CPU or to CUDA, "
                "or train with plain PyTorch on this device"
            )
        if obstacle := cuda_obstacle(device.index):
            raise UnsupportedDevice(obstacle)
        # ONNX Runtime has one switch for both. Dynamo exports again when torch's setting for products changes.
        convolutions = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        tf32 = torch.backends.cuda.matmul.fp32_precision == convolutions == "tf32"
        return cls(device, CUDA, onnxruntime.__version__, None, holds_halves=True, tf32=tf32, proven=False)

    def has_kernels_for(self, x: torch.Tensor) -> bool:
        """Whether the native kernels, which compute in float32, can take `x`."""
        return self.kernels is not None and x.device == self.device and self.computing_dtype(x.dtype) == torch.float32

    def prefers_gradient_kernels(self, dtype: torch.dtype) -> bool:
        """A few of the training build's are quicker than stock operators. None is as quick as the native kernels."""
        return self.training_build and self.provider == CPU and self.kernels is None and dtype == torch.float32

    def computing_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that a symbolic works in for `dtype`. torch's own kernels widen half precision too."""
        return torch.float32 if dtype in HALF_DTYPES else dtype
