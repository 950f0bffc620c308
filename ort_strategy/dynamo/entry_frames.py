"""The frames at which a capture starts."""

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
