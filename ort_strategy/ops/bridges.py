"""Running a user's `torch.autograd.Function` in Python, between graphs."""

import contextlib
import pickle
import weakref
from collections.abc import Iterable
from typing import TypeVar

import torch

FunctionType = TypeVar("FunctionType", bound=type[torch.autograd.Function])

_bridges: weakref.WeakSet[type[torch.autograd.Function]] = weakref.WeakSet()
_revision = 0


def revision() -> int:
    """Grows with each new bridge, so that graphs that traced the function before are exported again."""
    return _revision


def register_autograd_bridge(function: FunctionType) -> FunctionType:
    """Make a `torch.autograd.Function` run in Python, even if it could be traced. Usable as a class decorator."""
    global _revision
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise TypeError(f"register_autograd_bridge takes a subclass of torch.autograd.Function, not {function!r}.")
    if not getattr(function.forward, "_torchdynamo_disable", False):
        forward = torch.compiler.disable(function.forward, reason=f"{function.__qualname__} is an autograd bridge")
        function.forward = staticmethod(forward)  # type: ignore[method-assign]
        _revision += 1
    _bridges.add(function)
    return function


def registrations() -> list[bytes]:
    """The bridges, pickled by name. A class with no name can only be defined anew, with its registration."""
    entries = []
    for function in _bridges:
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            entries.append(pickle.dumps(function))
    return entries


def restore(entries: Iterable[bytes]) -> None:
    """Register what `registrations` gave in another process. A class that this one lacks cannot be called in it."""
    for pickled in entries:
        with contextlib.suppress(AttributeError, ImportError):
            register_autograd_bridge(pickle.loads(pickled))
