"""Hooks and autograd Functions that keep a record in Python, such as a list of activations or a count of calls.

Dynamo traces them and ties the graph to the record, which differs on every call. They belong between graphs.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from types import CodeType, FunctionType

import torch
from torch import nn

from ort_strategy.torch_compat.dynamo import disabled
from ort_strategy.torch_compat.modules import hook_tables


class StatefulFunctions:
    """The functions of one model that have turned out to keep a record."""

    def __init__(self) -> None:
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._codes: set[CodeType] = set()

    def __contains__(self, code: CodeType) -> bool:
        return code in self._codes

    def names(self) -> list[str]:
        return sorted(code.co_qualname for code in self._codes)

    def add_from(self, stack: Sequence[FrameSummary], root: nn.Module | None) -> bool:
        """Add the hooks and Functions that are on `stack`, and say whether there were any."""
        places = {(frame.filename, frame.lineno) for frame in stack}
        hooks = [hook for table in ([] if root is None else hook_tables(root)) for hook in table.values()]
        forwards = [function.forward for function in _subclasses(torch.autograd.Function)]
        found = [
            function
            for function in filter(None, map(_plain_function, hooks + forwards))
            if any((function.__code__.co_filename, line) in places for *_, line in function.__code__.co_lines())
        ]
        self._functions.update(found)
        self._codes.update(function.__code__ for function in found)
        return bool(found)

    def hidden_from_dynamo(self) -> contextlib.AbstractContextManager[None]:
        """While a frame is converted."""
        return disabled(self._functions, "it keeps a record in Python")


def _subclasses(base: type[torch.autograd.Function]) -> Iterator[type[torch.autograd.Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _plain_function(hook: object) -> FunctionType | None:
    """The function behind a partial, a method or a callable object."""
    hook = getattr(hook, "func", hook)
    hook = getattr(hook, "__func__", hook)
    function = hook if inspect.isfunction(hook) else type(hook).__call__
    return function if inspect.isfunction(function) else None
