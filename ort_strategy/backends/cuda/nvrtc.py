"""Compiles generated kernels with NVRTC, which torch's CUDA wheels bring together with its Python bindings."""

import functools
from importlib import resources
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError

HEADER = resources.files(__package__).joinpath("rows.cuh").read_text(encoding="utf-8")

# A product and a sum round apart, so that a value has the same bits in every kernel that computes it.
_OPTIONS = (b"--std=c++17", b"--device-as-default-execution-space", b"--fmad=false")


def compile_kernel(source: str, architecture: int) -> bytes:
    """The machine code for a GPU of compute capability `architecture`, such as 90."""
    from cuda.bindings import nvrtc

    program = _result(nvrtc.nvrtcCreateProgram((HEADER + source).encode(), b"rows.cu", 0, [], []))
    try:
        options = [*_OPTIONS, b"--gpu-architecture=sm_%d" % architecture]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_result(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise UnsupportedError(f"NVRTC does not compile a kernel: {log[:-1].decode()}\n{source}".strip())
        code = bytes(_result(nvrtc.nvrtcGetCUBINSize(program)))
        nvrtc.nvrtcGetCUBIN(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def obstacle(architecture: int) -> str | None:
    """Why no kernel can be compiled for such a GPU, and the cure."""
    try:
        compile_kernel("", architecture)
    except (ImportError, OSError, RuntimeError) as error:
        cause, major = str(error).partition("\n")[0], str(torch.version.cuda).partition(".")[0]
        nvrtc = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
        return (
            f"NVRTC cannot be used ({cause}). Training is right, but nothing is fused on the GPU, so expect about "
            f'eager\'s speed. Run: pip install "cuda-bindings=={major}.*" "{nvrtc}"'
        )
    return None


def _result(returned: tuple[Any, Any]) -> Any:
    status, value = returned
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return value
