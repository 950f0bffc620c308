"""What each device adds to the compiler. `ops/backend.py` has the protocol."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.backends.cpu import Bfloat16, CpuBackend, KernelProvider
from ort_strategy.backends.cuda import CudaBackend
from ort_strategy.backends.onnx import OnnxBackend
from ort_strategy.errors import UnsupportedDevice
from ort_strategy.ops.backend import Backend
from ort_strategy.runtime.native import kernel_library
from ort_strategy.runtime.providers import Provider


def device_of(inputs: Sequence[Any]) -> torch.device:
    """A graph that works on an accelerator may still take a few CPU tensors."""
    devices = (x.device for x in inputs if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def backend_for(device: torch.device) -> Backend:
    """Raises `UnsupportedDevice`."""
    if device.type == "cpu":
        kernels = kernel_library()
        return CpuBackend(KernelProvider(kernels), Bfloat16.chosen_for(kernels)) if kernels else OnnxBackend(Provider())
    if device.type == "cuda":
        return CudaBackend.of(device)
    raise UnsupportedDevice(
        f"ONNX Runtime has no provider for {device.type} tensors. Move the model to the CPU or to CUDA, "
        "or train with plain PyTorch on this device"
    )
