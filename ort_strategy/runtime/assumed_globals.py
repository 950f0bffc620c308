"""The globals that a custom backward or a hook reads, and whose values its graph has as constants."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.errors import UnsupportedError

Global = tuple[str, str]
"""The name of a module, and that of its variable."""


def values_of(assumed: Sequence[Global]) -> list[Any]:
    return [vars(sys.modules[module]).get(name) for module, name in assumed]


def check_unchanged(assumed: Sequence[Global], in_forward: Sequence[Any]) -> None:
    for (module, name), then, now in zip(assumed, in_forward, values_of(assumed), strict=True):
        if now is not then and (isinstance(then, torch.Tensor) or type(now) is not type(then) or now != then):
            raise UnsupportedError(
                f"{module}.{name} has changed since forward, and a custom backward or a hook that reads it was "
                "exported with its old value. Keep it in a dictionary or an attribute, which backward reads anew, or "
                "leave that module in torch with Options(exclude=...) or ORT_STRATEGY_EXCLUDE."
            )
