"""The frames at which a capture starts."""

import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from ort_strategy.torch_compat.private import always_optimize_code_objects


def _call_module(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return self._call_impl(*args, **kwargs)


def _call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def new_entry(target: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls targets like this one. It has a code object, and so a list of graphs, of its own."""
    template = _call_module if isinstance(target, nn.Module) else _call_function
    entry = types.FunctionType(template.__code__.replace(), template.__globals__)
    always_optimize_code_objects[entry.__code__] = True
    return entry


def is_entry(code: types.CodeType) -> bool:
    return code.co_filename == __file__ and code.co_name in (_call_module.__name__, _call_function.__name__)


def target_of(entry_frame: Any) -> Any:
    return entry_frame.f_locals[entry_frame.f_code.co_varnames[0]]


def called_module(entry_frame: Any) -> nn.Module | None:
    """The target, or the module whose method it is."""
    target = target_of(entry_frame)
    module = target.__self__ if isinstance(target, types.MethodType) else target
    return module if isinstance(module, nn.Module) else None


def name_of(target: object) -> str:
    """Of a module or a function that is called."""
    if isinstance(target, types.MethodType) and not hasattr(type(target.__self__), target.__name__):
        target = target.__self__  # A function that a trainer sets as `forward` may have any name.
    name = target.__class__.__name__  # A wrapper gives that of the model inside.
    return name if isinstance(target, nn.Module) else getattr(target, "__qualname__", name)


def innermost_call(frame: Any) -> str:
    """The name of what is being called, for a frame that is about to run."""
    caller: Any = sys._getframe()
    while frame and not is_entry(frame.f_code):
        frame = caller = caller.f_back
    return name_of(target_of(frame)) if frame else ""
