"""Running a call under Dynamo with this package's backend and settings.

`torch.compile` would apply the settings around every call. Here a call only switches the frame hook on; the settings
are applied by the hook's callback, which runs when there is something to export.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame, set_eval_frame_isolate_recompiles_id
from torch._dynamo import eval_frame

from ort_strategy.compiler.capture.frames import FrameConverter
from ort_strategy.compiler.capture.modules import uncompiled
from ort_strategy.debug import DebugOptions
from ort_strategy.ledger import Ledger, active_ledger
from ort_strategy.options import EVERYTHING, Options

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

inside_call: ContextVar[bool] = ContextVar("inside_call", default=False)
"""Whether an outer call has already decided between capture and plain torch."""


def untraced(function: Callable[..., Any]) -> Any:
    """Keep the frame hook off `function`'s own frame. Dynamo still inlines it into a caller that it traces."""
    eval_frame.skip_code(function.__code__)
    return function


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Within this block, modules that were captured in place run as if they were not."""
    token = inside_call.set(True)
    try:
        yield
    finally:
        inside_call.reset(token)


def _call_module(self: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
    return self._call_impl(*args, **kwargs)


def _call_function(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    return function(*args, **kwargs)


class Tracer:
    """The graphs of one model. It holds no module, so it can be kept for as long as the model lives."""

    def __init__(self, options: Options, ledger: Ledger, debug: DebugOptions | None = None) -> None:
        self.options = options
        self.ledger = ledger
        self._region = next(eval_frame._next_isolate_recompiles_id)
        self._converter = FrameConverter(options, debug or DebugOptions(), ledger)
        self._entries: dict[type, Callable[..., Any]] = {}

    @untraced
    def call(self, target: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        outer_callback = set_eval_frame(None)
        entry = self._entries.get(type(target)) or self._add_entry(target)
        outer_region = set_eval_frame_isolate_recompiles_id(self._region)
        ledger_token, call_token = active_ledger.set(self.ledger), inside_call.set(True)
        try:
            if EVERYTHING not in self.options.exclude:
                set_eval_frame(eval_frame._callback_from_stance(self._converter))
            return entry(target, args, kwargs)
        finally:
            set_eval_frame(None)
            inside_call.reset(call_token)
            active_ledger.reset(ledger_token)
            set_eval_frame_isolate_recompiles_id(outer_region)
            set_eval_frame(outer_callback)

    def _add_entry(self, target: Callable[..., Any]) -> Callable[..., Any]:
        """A frame of our own to trace, since Dynamo starts in none of `torch.nn`. Graphs are kept by code object."""
        template = _call_module if isinstance(target, nn.Module) else _call_function
        entry = types.FunctionType(template.__code__.replace(), template.__globals__)
        eval_frame.always_optimize_code_objects[entry.__code__] = True
        return self._entries.setdefault(type(target), entry)


class Capture:
    """A callable that runs a module or a function on ONNX Runtime, and charges `ledger` for it."""

    def __init__(
        self, target: Callable[..., Any], options: Options, ledger: Ledger, debug: DebugOptions | None = None
    ) -> None:
        self.target = uncompiled(target) if isinstance(target, nn.Module) else target
        self.tracer = Tracer(options, ledger, debug)

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.target(*args, **kwargs)
        return self.tracer.call(self.target, args, kwargs)
