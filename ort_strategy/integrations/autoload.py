"""The `torch.backends` entry point, which runs at the end of every `import torch`.

Lightning checks a strategy's name before it loads any plug-in, and importing it from here would be circular.
So this module waits for Lightning to be imported and then adds the names. It uses the standard library only.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")

_STRATEGY_NAMES: dict[str, dict[str, Any]] = {
    "ort": {},
    "ort_find_unused_parameters_true": {"find_unused_parameters": True},
    "ort_spawn": {"start_method": "spawn"},
    "ort_notebook": {"start_method": "fork"},
}

Listener = Callable[[ModuleType], object]


def install() -> None:
    """Make the strategy's names known to Lightning when it loads."""
    with suppress(Exception):  # torch would turn it into a failed import
        for package in TRAINER_PACKAGES:
            when_imported(f"{package}.strategies", _add_trainer_names)
        for package in FABRIC_PACKAGES:
            when_imported(f"{package}.strategies", _add_fabric_names)


def when_imported(name: str, listener: Listener) -> None:
    """Call `listener` with the module `name` once that has been imported, which may be now."""
    if (module := sys.modules.get(name)) is not None:
        _notify(listener, module)
        return
    _WATCHER.listeners.setdefault(name, []).append(listener)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def _add_trainer_names(strategies: ModuleType) -> None:
    _add_names(strategies.StrategyRegistry, "ORTStrategy")


def _add_fabric_names(strategies: ModuleType) -> None:
    _add_names(strategies.STRATEGY_REGISTRY, "ORTFabricStrategy")


def _add_names(registry: Any, class_name: str) -> None:
    for name, arguments in _STRATEGY_NAMES.items():
        if name not in registry:
            registry.register(name, partial(_create, class_name), description="Train on ONNX Runtime", **arguments)


def _create(class_name: str, **arguments: Any) -> object:
    return getattr(import_module("ort_strategy"), class_name)(**arguments)


def _notify(listener: Listener, module: ModuleType) -> None:
    try:
        listener(module)
    except Exception as error:  # A program that never asks for "ort" must still get its import.
        warnings.warn(f"ort-strategy could not add itself to {module.__name__}: {error!r}", stacklevel=1)


class _Watcher:
    """An import finder that finds nothing itself, and tells listeners when their module has run."""

    def __init__(self) -> None:
        self.listeners: dict[str, list[Listener]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.listeners:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec.loader, name)  # type: ignore[assignment]
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader = loader
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for listener in _WATCHER.listeners.pop(self._name, ()):
            _notify(listener, module)


_WATCHER = _Watcher()
