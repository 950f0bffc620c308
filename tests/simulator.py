"""A pretend GPU: the real provider on torch's CPU tensors, with each generated kernel compiled for the host."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from ort_strategy import backends
from ort_strategy.backends.cuda import CudaBackend, nvrtc
from ort_strategy.backends.cuda.codegen import KERNEL_NAME
from ort_strategy.backends.cuda.gpu import Gpu, address_of
from ort_strategy.backends.onnx.norms import in_float32
from ort_strategy.runtime.providers import Provider

aten = torch.ops.aten

COMPILER = [os.environ.get("CXX", "g++"), "-std=c++20", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-xc++"]
_one_launch_at_a_time = threading.RLock()


def translation_unit(sources):
    """Kernel `i` is launched by the function `launch{i}`."""
    parts = [f'#include "{Path(__file__).with_suffix(".h")}"', nvrtc.HEADER]
    for i, source in enumerate(sources):
        parameters = re.search(rf"{KERNEL_NAME}\(\s*(.*?)\) {{", source, re.S)[1].split(",")
        arguments = ", ".join(f"Argument{{p[{position}]}}" for position in range(len(parameters)))
        parts.append(source.replace(f" {KERNEL_NAME}(", f" kernel{i}("))
        parts.append(
            f'extern "C" void launch{i}(unsigned gx, unsigned gy, unsigned bx, unsigned by, void** given) {{\n'
            f"  run_grid([](void** p) {{ kernel{i}({arguments}); }}, {{gx, gy}}, {{bx, by}}, given);\n}}"
        )
    return "\n".join(parts)


def _library(sources):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernels.so")
        command = [*COMPILER, "-O1", "-shared", "-fPIC", "-o", file, "-"]
        compiled = subprocess.run(command, input=translation_unit(sources), text=True, capture_output=True)
        assert compiled.returncode == 0, compiled.stderr[:4000]
        return ctypes.CDLL(str(file))


@functools.cache
def _launcher():
    library = _library([])
    return [address_of(library.launch_kernel), address_of(library.current_stream), 0, -1]


@dataclass(frozen=True)
class SimulatedGpu(Gpu):
    def obstacle_to_kernels(self):
        return None

    def launcher(self):
        return _launcher()

    def run(self, session, tensors, bindings):
        with _one_launch_at_a_time:
            return session(tensors, bindings)

    def synchronise(self):
        pass

    def _load(self, sources):
        library = _library(sources)
        return [address_of(library[f"launch{i}"]) for i in range(len(sources))]


class PretendBackend(CudaBackend):
    @property
    def substitutes(self):
        """Only on a CPU does tracing round a norm's statistics."""
        norms = (aten.batch_norm, aten.group_norm, aten.instance_norm, aten.layer_norm)
        return super().substitutes | {op.default: in_float32 for op in norms}


GPU = SimulatedGpu(torch.device("cpu"), architecture=90, multiprocessors=2)


@contextlib.contextmanager
def pretend_device(gpu=GPU):
    """Graphs on the CPU go to the CUDA back end. The CPU provider stands in for ONNX Runtime's CUDA provider."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")  # torch has it only for CUDA.
    try:
        with mock.patch.object(backends, "backend_for", lambda device: PretendBackend.on(gpu, Provider())):
            yield
    finally:
        library._destroy()
