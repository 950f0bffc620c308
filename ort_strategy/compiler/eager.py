"""Dynamo's graph as a function that runs in torch."""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from ort_strategy.compiler.cache.pickling import Deferred


class EagerGraph:
    """Few runs ever call it, so it is unpickled only then."""

    def __init__(self, module: Deferred[fx.GraphModule]) -> None:
        self._module = module

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return self._module.get().forward

    def __reduce__(self) -> Any:
        return EagerGraph, (self._module,)
