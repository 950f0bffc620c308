"""`torch.no_grad()` and its like, where they are not entered at once. Dynamo takes each for a `set_grad_enabled`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.variables import GradModeVariable

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import around


@contextlib.contextmanager
def grad_modes_as_objects() -> Iterator[None]:
    """One restores the mode that it was entered in. One that outlives its graph is left to Python.

    Dynamo would restore the mode that it was made in, and would switch the mode by building it again.
    """
    switch_on_entry = weakref.WeakSet[GradModeVariable]()

    def create(original: Callable[..., Any], tx: Any, mode: Any, initialized: bool = False, **kwargs: Any) -> Any:
        variable = original(tx, mode, initialized, **kwargs)
        if not initialized:
            switch_on_entry.add(variable)
        return variable

    def use(original: Callable[..., Any], variable: GradModeVariable, *args: Any) -> Any:
        if variable in switch_on_entry:
            variable.initial_values = [torch.is_grad_enabled()]
        return original(variable, *args)

    with (
        around(GradModeVariable, "create", create),
        around(GradModeVariable, "enter", use),
        around(GradModeVariable, "call_function", use),
        patch.object(GradModeVariable, "reconstruct", lambda *_: break_graph("A grad mode that outlives its graph")),
    ):
        yield
