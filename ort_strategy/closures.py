"""What a function takes from the scopes around it."""

import contextlib
from types import FunctionType
from typing import Any


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    """By name. A variable that has no value yet is left out."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            enclosed[name] = cell.cell_contents
    return enclosed
