"""What a function takes from the scopes around it."""

import contextlib
import sys
from types import FunctionType, ModuleType
from typing import Any


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    """By name. A variable that has no value yet is left out."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            enclosed[name] = cell.cell_contents
    return enclosed


def module_of(scope: object) -> ModuleType | None:
    """The imported module whose globals these are."""
    module = sys.modules.get(str(scope.get("__name__"))) if type(scope) is dict else None
    return module if getattr(module, "__dict__", None) is scope else None
