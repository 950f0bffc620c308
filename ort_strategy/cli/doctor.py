"""Check the installation, and say how to cure each problem."""

import argparse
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

from ort_strategy.runtime.native import kernel_library, usable_libraries

_REINSTALL = "reinstall ort-strategy, adding `--force-reinstall --no-deps --no-cache-dir` to its pip command"
_REQUIRED = ("ort-strategy", "torch", "onnx", "onnx-ir")
_FRAMEWORKS = ("lightning", "pytorch-lightning", "accelerate", "transformers")
# Each of these installs the one folder `onnxruntime`. Add-ons such as onnxruntime-extensions have their own.
_ORT_DISTRIBUTION = re.compile(
    r"onnxruntime(-(gpu|training|training-cpu|directml|openvino|rocm|migraphx|qnn|cann|silicon|webgpu))?|ort-nightly.*"
)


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


def _onnx_runtime() -> Findings:
    found = {name: version for name, version in sorted(_installed().items()) if _ORT_DISTRIBUTION.fullmatch(name)}
    yield Fact("ONNX Runtime", ", ".join(f"{name} {version}" for name, version in found.items()) or "not installed")
    # `onnxruntime` comes with this package, so any other one is the user's choice.
    keep = next((name for name in found if name != "onnxruntime"), "onnxruntime")
    cure = f"pip uninstall -y {' '.join(found)} && pip install {keep}" if found else "pip install onnxruntime"
    if len(found) > 1:
        yield Problem(f"{' and '.join(found)} install into the same folder and overwrite each other's files.", cure)

    # In a process of its own, since a half-overwritten installation can crash on import.
    code = "import onnxruntime; print(', '.join(onnxruntime.get_available_providers()))"
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    probe = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, env=environment)
    if probe.returncode:
        error = _last_line(probe.stderr) or f"exit status {probe.returncode}"
        yield Problem(f"onnxruntime does not load: {error}", cure)
    else:
        yield Fact("providers", _last_line(probe.stdout))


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
        yield Problem(
            f"The native kernels were not built. {slower}", f"install GCC 11+ or Clang 14+, then {_REINSTALL}"
        )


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


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


_CHECKS: tuple[Callable[[], Findings], ...] = (_versions, _onnx_runtime, _native_kernels, _entry_points)
