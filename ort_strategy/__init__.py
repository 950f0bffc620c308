"""Train PyTorch models on ONNX Runtime."""

# `import torch` loads this file for the entry point, so it imports nothing until a name is asked for.

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ort_strategy.debug import DebugOptions as DebugOptions
    from ort_strategy.debug import LogLevel as LogLevel
    from ort_strategy.diagnostics.report import report as report
    from ort_strategy.errors import ORTWarning as ORTWarning
    from ort_strategy.errors import UnsupportedError as UnsupportedError
    from ort_strategy.integrations.fabric import ORTFabricStrategy as ORTFabricStrategy
    from ort_strategy.integrations.optimizers import fuse_optimizer as fuse_optimizer
    from ort_strategy.integrations.strategy import ORTStrategy as ORTStrategy
    from ort_strategy.module import ORTModule as ORTModule
    from ort_strategy.ops.bridges import register_autograd_bridge as register_autograd_bridge
    from ort_strategy.ops.registrations import register_gradient as register_gradient
    from ort_strategy.ops.registrations import register_symbolic as register_symbolic
    from ort_strategy.ops.registrations import unregister_symbolic as unregister_symbolic
    from ort_strategy.options import Options as Options
    from ort_strategy.options import SkipCheck as SkipCheck
    from ort_strategy.passes.subgraphs import symbolic_override as symbolic_override

_HOMES = {
    "DebugOptions": "debug",
    "LogLevel": "debug",
    "ORTFabricStrategy": "integrations.fabric",
    "ORTModule": "module",
    "ORTStrategy": "integrations.strategy",
    "ORTWarning": "errors",
    "Options": "options",
    "SkipCheck": "options",
    "UnsupportedError": "errors",
    "fuse_optimizer": "integrations.optimizers",
    "register_autograd_bridge": "ops.bridges",
    "register_gradient": "ops.registrations",
    "register_symbolic": "ops.registrations",
    "report": "diagnostics.report",
    "symbolic_override": "passes.subgraphs",
    "unregister_symbolic": "ops.registrations",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ort_strategy.garbage import lasting_objects

    with lasting_objects():
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    # Pickles and tracebacks then name the public home, which survives moving a file.
    value.__module__ = __name__
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
