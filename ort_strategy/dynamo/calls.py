"""Running a call under Dynamo with this package's backend and settings.

`torch.compile` would apply the settings around every call. Here a call only switches CPython's frame hook on, and the
settings are applied by the hook's callback, which runs when there is something to export.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ort_strategy.debug import DebugOptions
from ort_strategy.diagnostics.profiling import active_sample, in_call, on_purpose
from ort_strategy.diagnostics.statistics import Fallback, Statistics, active_statistics
from ort_strategy.diagnostics.steps import as_call_of
from ort_strategy.dynamo import inference_mode, modes
from ort_strategy.dynamo.cache_scopes import SCOPE
from ort_strategy.dynamo.call_hooks import active_tracer, is_inner_call, waiting_tracer
from ort_strategy.dynamo.entry_frames import name_of
from ort_strategy.dynamo.frame_backend import RunInPython
from ort_strategy.dynamo.frames import FrameConverter, LookAgain
from ort_strategy.dynamo.model import Model
from ort_strategy.dynamo.sampling import Sampler, key_of
from ort_strategy.options import EVERYTHING, Options
from ort_strategy.torch_compat.dynamo import untraced
from ort_strategy.torch_compat.modules import uncompiled
from ort_strategy.torch_compat.private import callback_from_stance, set_eval_frame

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Tracer:
    """The graphs of one model. It does not keep the model alive, and its graphs are dropped with it."""

    def __init__(
        self, root: nn.Module | None, options: Options, statistics: Statistics, debug: DebugOptions | None = None
    ) -> None:
        self.statistics = statistics
        self.model = Model(root, options.exclude, statistics)
        self._converter = FrameConverter(self.model, options, debug or DebugOptions(), statistics)
        self.sampler = Sampler(statistics, options.strict, debug or DebugOptions())
        self._all_excluded = EVERYTHING in options.exclude
        if self._all_excluded:
            self.model.find_exclusions()

    @untraced
    def call(self, target: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        outer_callback = set_eval_frame(None)
        SCOPE.enter()
        outermost = active_tracer.get() is not self
        statistics_token, tracer_token = active_statistics.set(self.statistics), active_tracer.set(self)
        inner_token = None if outermost else is_inner_call.set(True)
        try:
            if not outermost:
                with contextlib.nullcontext() if active_sample.get() is None else in_call(name_of(target)):
                    return self._dispatch(target, args, kwargs)
            with as_call_of(self.statistics, key := key_of(target)):
                if self.sampler.is_due(key) and not modes.reason_for_torch(kwargs):
                    return self.sampler.sample(target, functools.partial(self._call_outermost, target, args, kwargs))
                return self._call_outermost(target, args, kwargs)
        finally:
            if inner_token:
                is_inner_call.reset(inner_token)
            active_tracer.reset(tracer_token)
            active_statistics.reset(statistics_token)
            SCOPE.leave()
            set_eval_frame(outer_callback)

    def excludes(self, module: nn.Module) -> bool:
        return self.model.excludes(module)

    def _call_outermost(self, target: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        try:
            result = self._dispatch(target, args, kwargs)
        except BaseException:
            self._converter.pending_breaks.forget()
            raise
        self._converter.pending_breaks.confirm()
        return result

    def _dispatch(self, target: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        entry = self._converter.entry_for(target)
        if self._all_excluded or self.model.excludes(target):
            with on_purpose():
                return entry(target, args, kwargs)
        if reason := modes.reason_for_torch(kwargs):
            self.statistics.add_left_in_torch(Fallback(type(target).__name__, reason, "", deliberate=True))
            with on_purpose():
                return entry(target, args, kwargs)
        if torch.is_inference_mode_enabled() and inference_mode.can_leave_inference_mode(target):
            with inference_mode.as_no_grad((args, kwargs)) as (args, kwargs):
                return self._dispatch(target, args, kwargs)
        while True:
            set_eval_frame(callback_from_stance(self._converter))  # type: ignore[arg-type]
            try:
                return entry(target, args, kwargs)
            except LookAgain:
                continue
            except RunInPython:
                break
            finally:
                set_eval_frame(None)
        with on_purpose():
            result = entry(target, args, kwargs)
        reason = "its graph raised an error that its own code handles, so that call ran in torch"
        self.statistics.add_left_in_torch(Fallback(name_of(target), reason, "", deliberate=True))
        return result


class Capture:
    """A callable that runs a module or a function on ONNX Runtime."""

    def __init__(self, target: Callable[..., Any], tracer: Tracer) -> None:
        self.target = uncompiled(target) if isinstance(target, nn.Module) else target
        self.tracer = tracer

    @classmethod
    def of(
        cls, module: nn.Module, options: Options, statistics: Statistics, debug: DebugOptions | None = None
    ) -> "Capture":
        """With graphs of its own."""
        tracer = Tracer(uncompiled(module), options, statistics, debug)
        tracer.model.check_exclusions()
        return cls(module, tracer)

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.target(*args, **kwargs)
        return self.tracer.call(self.target, args, kwargs)

    def through_own_call(self) -> "Capture":
        """For a wrapper, which stands in for all of `module(...)`. Its class may have overridden `__call__`."""
        is_overridden = type(self.target).__call__ is not nn.Module.__call__
        return Capture(self.target.__call__, self.tracer) if is_overridden else self  # type: ignore[operator]

    def around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """`method`, which runs in Python, with the calls that it makes of the model's modules captured."""

        @functools.wraps(method)
        def with_modules_captured(*args: Any, **kwargs: Any) -> Any:
            self.tracer.model.capture_parts()
            token = waiting_tracer.set(self.tracer)
            try:
                return self.tracer.sampler.sample_result(functools.partial(method, *args, **kwargs))
            finally:
                waiting_tracer.reset(token)

        return with_modules_captured
