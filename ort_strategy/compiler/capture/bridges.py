"""Running a user's `torch.autograd.Function` in Python, between graphs."""

from typing import TypeVar

import torch

FunctionType = TypeVar("FunctionType", bound=type[torch.autograd.Function])


def register_autograd_bridge(function: FunctionType) -> FunctionType:
    """Make a `torch.autograd.Function` run in Python, even if it could be traced. Usable as a class decorator."""
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise TypeError(f"register_autograd_bridge takes a subclass of torch.autograd.Function, not {function!r}.")
    if not getattr(function.forward, "_torchdynamo_disable", False):
        reason = f"{function.__qualname__} is an autograd bridge"
        function.forward = staticmethod(torch.compiler.disable(function.forward, reason=reason))  # type: ignore[method-assign]
    return function
