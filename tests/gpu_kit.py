"""What the tests of the CUDA back end share. Each runs on the pretend device, or on a GPU if there is one."""

import contextlib
import copy
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import simulator
import torch

from ort_strategy import ORTModule, report
from ort_strategy.backends.cuda import model, nvrtc
from ort_strategy.backends.cuda.launch import Launches

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")

_compiled = set()


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@contextlib.contextmanager
def recorded_launches():
    """Gives a list of what each distinct Launch node has done, for each shape."""
    seen = []

    def record(*arguments):
        seen.append(Launches(*arguments))
        return seen[-1]

    with mock.patch.object(model, "Launches", record):
        yield seen


def check_without_a_gpu(launches):
    """Each kernel compiles with NVRTC, and runs under the host's sanitizers on buffers of the very sizes it gets."""
    if HAS_GPU:  # It has just run there, and compute-sanitizer checks it.
        return
    sources = list(dict.fromkeys(kernel.source for each in launches for kernel in each.kernels))
    for source in set(sources) - _compiled:
        assert all(nvrtc.compile_kernel(source, architecture).startswith(b"\x7fELF") for architecture in (80, 90))
        _compiled.add(source)
    ran = run_sanitized(sources, launches)
    assert ran.returncode == 0, ran.stderr[:4000]


def run_sanitized(sources, launches):
    main = "\nint main() {\n" + "\n".join(_as_block(each, sources) for each in launches) + "\n}\n"
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "kernels")
        command = [*simulator.COMPILER, "-O1", *sanitizers, "-o", program, "-"]
        subprocess.run(command, input=simulator.translation_unit(sources) + main, text=True, check=True)
        return subprocess.run([program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})


def _as_block(launches, sources):
    """No address in a kernel depends on data, so zeros serve as well as any."""
    counts = [*launches.inputs, *((dtype, torch.Size(shape).numel()) for dtype, shape in launches.buffers)]
    lines = [f"void* t{i} = calloc({count}, {dtype.itemsize});" for i, (dtype, count) in enumerate(counts)]
    for kernel in launches.kernels:
        given = [*(f"&t{i}" for i in kernel.tensors), *(f"&n[{i}]" for i in range(len(kernel.numbers)))]
        shape = ", ".join(map(str, kernel.grid + kernel.block))
        lines.append(f"{{ long long n[] = {{{', '.join(map(str, [*kernel.numbers, 0]))}}};")
        lines.append(f"void* p[] = {{{', '.join(given)}}}; launch{sources.index(kernel.source)}({shape}, p); }}")
    return "{\n" + "\n".join([*lines, *(f"free(t{i});" for i in range(len(counts)))]) + "\n}"


def gradients(module, batches, dtype=None):
    """Of the first result, summed over the batches. `dtype` is autocast's."""
    module.zero_grad()
    for batch in batches:
        with torch.autocast(batch[0].device.type, dtype, enabled=dtype is not None):
            loss = module(*batch)[0]
        loss.backward()
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad])


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_trains_as_eager(module, batches, dtype=None, **options):
    """In half precision, float32 is the referee: the gradients are about as near to its as eager's are."""
    wrapped = ORTModule(copy.deepcopy(module), {"strict": True, **options})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = gradients(module, batches)
        allowed = 1e-4 if dtype is None else 1.5 * distance(gradients(module, batches, dtype), exact)
        error = distance(gradients(wrapped, batches, dtype), exact)
    assert error < allowed, (error, allowed)
    assert report(wrapped).ort_calls >= 2 * len(batches)
    return wrapped
