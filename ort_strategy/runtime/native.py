"""Finds the library of native kernels that suits this CPU."""

import ctypes
import functools
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import ort_strategy
from ort_strategy import words
from ort_strategy.errors import ORTWarning

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
COMPILERS = "Clang 14+" if sys.platform == "win32" else "GCC 11+ or Clang 14+"

# Slowest first, each with the level that it needs, as cpu_probe numbers them. Every 64-bit Arm CPU has NEON.
_INSTRUCTION_SETS = {"portable": 0, "neon": 0, "avx2": 1, "avx512": 2}


@dataclass(frozen=True)
class KernelLibrary:
    """A shared library of ONNX Runtime custom operators, built for one instruction set."""

    path: Path
    isa: str


@functools.cache
def kernel_library() -> KernelLibrary | None:
    """The fastest library that this CPU runs, or the one that `ORT_STRATEGY_ISA` names."""
    wanted = words.variable("ORT_STRATEGY_ISA").lower()
    if wanted == "none":
        return None
    libraries = {library.isa: library for library in usable_libraries()}
    if wanted:
        if wanted not in libraries:
            choices = ", ".join([*libraries, "none"])
            raise ValueError(f"ORT_STRATEGY_ISA is {wanted!r}, but on this machine it can only be one of: {choices}")
        return libraries[wanted]
    if not libraries:
        warnings.warn(
            "ort-strategy was installed without its native kernels. Training is right, but attention, the loss, "
            "dropout and normalisation run unfused, so expect it to be slower than plain PyTorch. To get them, "
            f"install {COMPILERS} and reinstall with `pip install --force-reinstall --no-deps --no-cache-dir`.",
            ORTWarning,
            stacklevel=2,
        )
        return None
    return [*libraries.values()][-1]


def usable_libraries() -> list[KernelLibrary]:
    """Every library that was built and that this CPU can run, slowest first."""
    probe = installed_library("cpu_probe")
    level = ctypes.CDLL(str(probe)).ort_strategy_cpu_level() if probe else 0
    paths = {isa: installed_library(f"kernels_{isa}") for isa, needed in _INSTRUCTION_SETS.items() if needed <= level}
    return [KernelLibrary(path, isa) for isa, path in paths.items() if path]


@functools.cache
def bfloat16_level() -> int:
    """0 if this CPU cannot multiply bfloat16, 1 if its vectors can, and 2 if it has matrix units for that too."""
    probe = installed_library("cpu_probe")
    return ctypes.CDLL(str(probe)).ort_strategy_bfloat16_level() if probe else 0


def installed_library(name: str) -> Path | None:
    """An editable install keeps the libraries apart from the source, so every folder of the package is searched."""
    paths = (Path(folder, "lib", name + LIBRARY_SUFFIX) for folder in ort_strategy.__path__)
    return next((path for path in paths if path.is_file()), None)
