"""The distributions of ONNX Runtime. They all install the one folder `onnxruntime`, and pip lets them."""

import sys
from collections.abc import Iterable
from importlib import metadata

DEFAULT = "onnxruntime"

_VARIANTS = ("gpu", "training", "training-cpu", "cann", "directml", "migraphx", "openvino", "qnn", "rocm", "webgpu")


def installed() -> dict[str, str]:
    """Versions by name, of those in the folder that Python imports from. Any further along the path is not in use."""
    names = [DEFAULT, *(f"{DEFAULT}-{variant}" for variant in _VARIANTS)]
    for folder in sys.path:
        found = {name: each.version for name in names for each in metadata.distributions(name=name, path=[folder])}
        if found:
            return found
    return {}


def switch_command(wanted: str, present: Iterable[str]) -> str:
    """Removing any one deletes the files of all, so all must go first."""
    removal = " ".join(present)
    return f"pip uninstall -y {removal} && pip install {wanted}" if removal else f"pip install {wanted}"


def repair_command(present: Iterable[str]) -> str:
    """The default comes with this package, so any other is the user's choice, and stays."""
    names = list(present)
    return switch_command(next((name for name in names if name != DEFAULT), DEFAULT), names)


def clash(present: dict[str, str]) -> str | None:
    if len(present) < 2:
        return None
    names = " and ".join(f"{name} {version}" for name, version in present.items())
    return f"{names} install into the same folder and overwrite each other's files."
