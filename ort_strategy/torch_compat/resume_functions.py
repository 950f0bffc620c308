"""The functions that Dynamo makes of the rest of a frame, after a graph break."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

from torch._dynamo.resume_execution import ContinueExecutionCache, ReenterWith

from ort_strategy.closures import enclosed_by
from ort_strategy.torch_compat.names import around

Recipes = dict[int, tuple[Any, ...]]
"""For the `id` of a function's code, the arguments from which Dynamo makes it."""


@contextlib.contextmanager
def recording_recipes(code: CodeType, recipes: Recipes) -> Iterator[None]:
    """Of the functions that resume `code`."""

    def lookup(original: Callable[..., CodeType], interrupted: CodeType, *arguments: Any) -> CodeType:
        made = original(interrupted, *_interned(arguments))
        if interrupted is code:
            recipes[id(made)] = arguments
        return made

    with around(ContinueExecutionCache, "lookup", lookup):
        yield


@dataclass(frozen=True)
class ResumeFunction:
    """Dynamo makes it again, since it must know where a function came from to break that in turn."""

    recipe: tuple[Any, ...]
    is_bare_code: bool
    """Before 2.13, that is what stands for a function with a closure. Since then a factory does."""

    @classmethod
    def of(cls, installed: Any, recipes: Recipes) -> "ResumeFunction | None":
        """`installed` is a global that Dynamo has added."""
        parts = [installed.__code__, *enclosed_by(installed).values()] if type(installed) is FunctionType else []
        recipe = next((recipes[id(part)] for part in (installed, *parts) if id(part) in recipes), None)
        return None if recipe is None else cls(recipe, type(installed) is CodeType)

    def make(self, frame: Any, name: str) -> Any:
        code, scope = ContinueExecutionCache.lookup(frame.f_code, *_interned(self.recipe)), frame.f_globals
        if self.is_bare_code:
            return code
        if code.co_freevars:
            return lambda closure: FunctionType(code, scope, name, None, closure)
        return FunctionType(code, scope, name)


def _interned(item: Any) -> Any:
    """Dynamo tells constants apart by identity. The code must be the same in each process, since it is in a key."""
    if type(item) is ReenterWith:
        return replace(item, target_values=_interned(item.target_values))
    if type(item) is tuple:
        return tuple(map(_interned, item))
    return sys.intern(item) if type(item) is str else item
