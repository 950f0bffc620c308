"""Check the installation, and say how to cure each problem."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

from ort_strategy.runtime import distributions
from ort_strategy.runtime.native import COMPILERS, installed_library, kernel_library, usable_libraries
from ort_strategy.support import TESTED_TORCH, TORCH_CURE, is_tested_torch

_REINSTALL = "reinstall ort-strategy, adding `--force-reinstall --no-deps --no-cache-dir` to its pip command"
_REQUIRED = ("ort-strategy", "torch", "onnx", "onnx-ir")
_FRAMEWORKS = ("lightning", "pytorch-lightning", "accelerate", "transformers")
_CUDA_PROBE = """
import json, torch
from ort_strategy.backends.cuda import Gpu, PluginProvider
gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
obstacles = [PluginProvider().obstacle(), Gpu.of(gpus[0]).obstacle_to_kernels()] if gpus else [None, None]
print(json.dumps([[torch.cuda.get_device_name(gpu) for gpu in gpus], *obstacles]))
"""


@dataclass(frozen=True)
class Fact:
    subject: str
    value: str


@dataclass(frozen=True)
class Problem:
    description: str
    cure: str


Findings = Iterator[Fact | Problem]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is a problem."


def run(args: argparse.Namespace) -> int:
    findings = [finding for check in _CHECKS for finding in check()]
    for fact in (finding for finding in findings if isinstance(finding, Fact)):
        print(f"{fact.subject:<20}{fact.value}")
    problems = [finding for finding in findings if isinstance(finding, Problem)]
    for problem in problems:
        print("\n" + textwrap.fill(f"Problem: {problem.description}", width=100, subsequent_indent=" " * 9))
        print(f"Cure:    {problem.cure}")
    if not problems:
        print("\nNo problems found.")
    return 1 if problems else 0


def _versions() -> Findings:
    yield Fact("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    installed = _installed()
    for name in (*_REQUIRED, *_FRAMEWORKS):
        yield Fact(name, installed.get(name, "not installed"))
        if name in _REQUIRED and name not in installed:
            yield Problem(f"{name} is not installed.", f"pip install {name}")
    if "torch" in installed and not is_tested_torch(installed["torch"]):
        yield Problem(f"torch {installed['torch']} is not among the tested releases, {TESTED_TORCH}.", TORCH_CURE)


def _onnx_runtime() -> Findings:
    found = distributions.installed()
    yield Fact("ONNX Runtime", ", ".join(f"{name} {version}" for name, version in found.items()) or "not installed")
    cure = distributions.repair_command(found)
    if clash := distributions.clash(found):
        yield Problem(clash, cure)
    try:
        providers = _probe("import onnxruntime; print(', '.join(onnxruntime.get_available_providers()))")
    except ChildProcessError as error:
        yield Problem(f"onnxruntime does not load: {error}", cure)
    else:
        yield Fact("providers", providers)


def _cuda() -> Findings:
    yield Fact("CUDA path", "untested on hardware: each graph is compared with torch on its first call")
    yield Fact("CUDA provider", "built" if installed_library("cuda_provider") else "not built")
    if _installed().get("torch", "+cpu").endswith("+cpu"):
        yield Fact("GPUs", "not looked for: torch is a CPU build")
        return
    try:
        names, to_provider, to_kernels = json.loads(_probe(_CUDA_PROBE))
    except ChildProcessError as error:
        yield Fact("GPUs", f"unknown: {error}")
        return
    yield Fact("GPUs", ", ".join(names) or "none")
    if to_provider:
        why, _, cure = to_provider.partition(". ")
        yield Problem(f"CUDA tensors would train in torch, because {why}.", cure)
    if to_kernels:
        why, _, cure = to_kernels.rpartition(". Run: ")
        yield Problem(f"{why}.", cure)


def _native_kernels() -> Findings:
    try:
        with warnings.catch_warnings(action="ignore"):
            library, usable = kernel_library(), [library.isa for library in usable_libraries()]
    except ValueError as error:
        yield Problem(str(error), "unset ORT_STRATEGY_ISA")
        return
    except OSError as error:
        yield Problem(f"The native kernels do not load: {error}", _REINSTALL)
        return
    slower = "Training is right, but slower than it could be."
    if library is not None:
        yield Fact("native kernels", f"{library.isa} (usable on this CPU: {', '.join(usable)})")
    elif usable:
        yield Fact("native kernels", "switched off")
        yield Problem(f"ORT_STRATEGY_ISA switches the native kernels off. {slower}", "unset ORT_STRATEGY_ISA")
    else:
        yield Fact("native kernels", "not built")
        yield Problem(f"The native kernels were not built. {slower}", f"install {COMPILERS}, then {_REINSTALL}")


def _entry_points() -> Findings:
    for group, name in (("torch.backends", "ort_strategy"), ("torch_dynamo_backends", "onnxrt")):
        if name not in metadata.entry_points(group=group).names:
            yield Problem(f"The entry point {name} is missing from {group}, so frameworks cannot find it.", _REINSTALL)
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        yield Problem(
            'TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading plug-ins, so Lightning will not know "ort".',
            "unset TORCH_DEVICE_BACKEND_AUTOLOAD, or add `from ort_strategy import ORTStrategy` to the script",
        )


def _installed() -> dict[str, str]:
    """Versions by normalised name. Of two with one name, the earlier on `sys.path` is the one that Python imports."""
    found = [distribution.metadata for distribution in metadata.distributions()]
    return {re.sub(r"[-_.]+", "-", info["Name"]).lower(): info["Version"] for info in found[::-1] if "Name" in info}


def _probe(code: str) -> str:
    """The last line that `code` prints, in a process of its own: a half-overwritten installation can crash."""
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    probe = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, env=environment)
    if probe.returncode:
        raise ChildProcessError(_last_line(probe.stderr) or f"exit status {probe.returncode}")
    return _last_line(probe.stdout)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


_CHECKS: tuple[Callable[[], Findings], ...] = (_versions, _onnx_runtime, _native_kernels, _cuda, _entry_points)
