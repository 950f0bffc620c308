"""A GPU, as far as generated kernels need it. Everything else on it is torch's business."""

import ctypes
import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.backends.aten.records import DEVICE_TYPES
from ort_strategy.backends.cuda import nvrtc
from ort_strategy.backends.cuda.codegen import KERNEL_NAME
from ort_strategy.runtime.plan import SessionCall
from ort_strategy.runtime.sizes import Bindings
from ort_strategy.torch_compat.private import TORCH_EXTENSION

_kernels: dict["Gpu", dict[str, int]] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class Gpu:
    """The tests have a subclass that runs the same kernels on the host."""

    device: torch.device
    architecture: int
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        properties = torch.cuda.get_device_properties(device)
        return cls(device, 10 * properties.major + properties.minor, properties.multi_processor_count)

    def obstacle_to_kernels(self) -> str | None:
        return nvrtc.obstacle(self.architecture)

    def kernels(self, sources: Collection[str]) -> Mapping[str, int]:
        """The handle of each source's kernel. They stay loaded until the process ends."""
        with _loading:
            known = _kernels.setdefault(self, {})
            if missing := [source for source in dict.fromkeys(sources) if source not in known]:
                known.update(zip(missing, self._load(missing), strict=True))
            return {source: known[source] for source in sources}

    def launcher(self) -> Sequence[int]:
        """How the record of a Launch node starts."""
        current_stream = ctypes.CDLL(TORCH_EXTENSION).aoti_torch_get_current_cuda_stream
        return [*map(address_of, (_driver().cuLaunchKernel, current_stream)), DEVICE_TYPES["cuda"], self.device.index]

    def run(self, session: SessionCall, tensors: list[torch.Tensor], bindings: Bindings) -> list[torch.Tensor]:
        """Call `session` with this as the current device."""
        if torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.run(session, tensors, bindings)
        # A thread of autograd's that has not yet called CUDA has a current device, but no context.
        _check(_driver().cuCtxSetCurrent(_context(self.device.index)))
        return session(tensors, bindings)

    def synchronise(self) -> None:
        """Raises torch's error if earlier work has failed."""
        torch.cuda.synchronize(self.device)

    def _load(self, sources: Sequence[str]) -> list[int]:
        with ThreadPoolExecutor() as pool:
            codes = list(pool.map(functools.partial(nvrtc.compile_kernel, architecture=self.architecture), sources))
        handles = []
        for code in codes:
            module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
            _check(_driver().cuModuleLoadData(ctypes.byref(module), code))
            _check(_driver().cuModuleGetFunction(ctypes.byref(kernel), module, KERNEL_NAME.encode()))
            handles.append(address_of(kernel))
        return handles


def address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """The one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


def _check(status: int) -> None:
    if status:
        message = ctypes.c_char_p(b"unknown")
        _driver().cuGetErrorString(status, ctypes.byref(message))
        error = torch.OutOfMemoryError if message.value == b"out of memory" else RuntimeError
        raise error(f"CUDA error: {(message.value or b'').decode()}")
