"""Has `torch.compile(module, backend="ort")` capture as `ORTModule` does. Accelerate and transformers come this way.

A backend gets only the graphs that Dynamo's default settings leave over: none at all for a model whose layers are
checkpointed, or whose loop has a graph break. So the wrapper that `torch.compile` returns is given a `Capture` instead.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ort_strategy.diagnostics.statistics import statistics_of
from ort_strategy.dynamo.backend import ort
from ort_strategy.dynamo.call_hooks import untraced
from ort_strategy.dynamo.calls import Capture
from ort_strategy.dynamo.tree import CapturedTree
from ort_strategy.integrations.wrapping import is_metric
from ort_strategy.options import as_options
from ort_strategy.torch_compat.compiled import backend_of, has_own_forward, on_compiled_modules


@functools.cache
def load_backend() -> Callable[..., Any]:
    """Nothing of torch's changes until someone asks for the backend."""
    on_compiled_modules(_await_first_call)
    return ort


def _await_first_call(wrapper: nn.Module, context: Any) -> None:
    backend, keywords = backend_of(context)
    if backend is ort:
        vars(wrapper)["_compiled_call_impl"] = _FirstCall(wrapper, keywords.get("options"))


class _FirstCall:
    """Only a call shows whether the module is a whole model, and whether Accelerate has prepared it."""

    def __init__(self, wrapper: nn.Module, options: Any) -> None:
        self._wrapper, self._options = wrapper, options

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper
        # The blocks of a model that are compiled one by one share their graphs, which only Dynamo's own cache allows.
        if has_own_forward(wrapper) and not any(_is_model_call(frame, wrapper) for frame in _callers()):
            wrapper.forward = self._forward()
        if vars(wrapper).get("_compiled_call_impl") is self:
            del vars(wrapper)["_compiled_call_impl"]
        return wrapper._call_impl(*args, **kwargs)

    @untraced
    def _forward(self) -> Callable[..., Any]:
        outer: Any = self._wrapper._orig_mod
        module = outer.module if isinstance(outer, DistributedDataParallel) else outer
        options = as_options(self._options)
        if getattr(outer, "_is_accelerate_prepared", False):
            # A trainer evaluates the model that it was given, and may call its parts, bypassing the wrapper.
            CapturedTree(module, options, leave_out=is_metric)
            return outer.__call__
        capture = Capture(module, options, statistics_of(module))
        return capture if module is outer else capture.around(outer.__call__)


@untraced
def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        yield frame


@untraced
def _is_model_call(frame: FrameType, wrapper: nn.Module) -> bool:
    if frame.f_code is not nn.Module._call_impl.__code__:
        return False
    module = frame.f_locals["self"]
    return not isinstance(module, DistributedDataParallel) and any(part is wrapper for part in module.modules())
