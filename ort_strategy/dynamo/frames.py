"""The callback that CPython's frame hook calls for a frame that no captured graph fits.

It decides whether the frame is worth a graph, has Dynamo convert it, and keeps the record. A call is first tried as
one graph. If that fails, it runs in Python, and the frames and modules that it reaches are tried in turn.
"""

import functools
import sys
import threading
import time
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.call_stack import in_one_chunk
from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics import cures
from ort_strategy.diagnostics.profiling import not_sampled
from ort_strategy.diagnostics.statistics import Fallback, Remark, Statistics
from ort_strategy.dynamo import cache_entries, causes, skip_rules
from ort_strategy.dynamo.call_hooks import is_inner_call
from ort_strategy.dynamo.causes import Cause
from ort_strategy.dynamo.entry_frames import called_module, is_entry, new_entry
from ort_strategy.dynamo.exporting import Exporter
from ort_strategy.dynamo.frame_backend import FrameBackend
from ort_strategy.dynamo.frame_cache import FrameEntry, KnownBreak
from ort_strategy.dynamo.graph_breaks import PendingBreaks
from ort_strategy.dynamo.model import Model
from ort_strategy.dynamo.regions import WARN_AT, Region, region_of
from ort_strategy.dynamo.settings import SeenSizes, dynamo_settings
from ort_strategy.dynamo.sizes import symbolic_sizes, tensors_of
from ort_strategy.dynamo.stateful import StatefulFunctions
from ort_strategy.dynamo.subclasses import is_subclass
from ort_strategy.dynamo.verdicts import NOT_NOW, NOT_NOW_NOR_BELOW, verdict_for
from ort_strategy.errors import ORTWarning, UnsupportedError
from ort_strategy.garbage import collections_postponed
from ort_strategy.options import Options
from ort_strategy.torch_compat.attempts import UNTRACEABLE, after_tracing
from ort_strategy.torch_compat.modules import hook_tables, owner_of
from ort_strategy.torch_compat.patches.handlers import handled_operators_stay_in_python
from ort_strategy.torch_compat.patches.subclasses import traced_as_plain
from ort_strategy.torch_compat.private import (
    TORCH_DYNAMO_RESUME_IN_PREFIX,
    CacheEntry,
    ConvertFrameReturn,
    DynamoFrameType,
    Hooks,
    convert_frame,
    count_dispatch_modes,
    dynamo_config,
    exc,
    graph_break_reasons,
    wrap_guarded_code,
)
from ort_strategy.torch_compat.shapes import forget_finished_traces


class LookAgain(BaseException):
    """Another thread was exporting, perhaps the very graph that this call lacks. Nothing of the call has run."""


@dataclass
class _History:
    """What is known of the frames that ran for one module."""

    regions: dict[tuple[types.CodeType, bool], Region] = field(default_factory=dict)
    seen_sizes: SeenSizes = field(default_factory=SeenSizes)
    initialised: bool = False


class FrameConverter:
    """Converts the frames of one model. Its graphs are kept apart from all others, and dropped when it is."""

    def __init__(self, model: Model, options: Options, debug: DebugOptions, statistics: Statistics) -> None:
        self.pending_breaks = PendingBreaks()
        self._model = model
        self._strict = options.strict
        self._debug = debug
        self._statistics = statistics
        # Dynamo looks for this name to tell whose graphs are whose.
        self._torchdynamo_orig_backend = self._backend = FrameBackend(Exporter(options, debug), statistics)
        self._dynamo = convert_frame.convert_frame_assert(self._backend, one_graph=False)
        self._entries: dict[object, Callable[..., Any]] = {}
        self._histories = WeakIdKeyDictionary()
        self._ownerless = _History()
        self._stateful = StatefulFunctions()
        self._blamed: set[tuple[str, str]] = set()
        self._codes: dict[int, types.CodeType] = {}
        weakref.finalize(self, cache_entries.discard_graphs, self._codes.values(), self._backend).atexit = False
        weakref.finalize(self, forget_finished_traces).atexit = False

    def entry_for(self, target: Callable[..., Any]) -> Callable[..., Any]:
        """The function through which to call `target`. Modules of one class share it, and so can share graphs."""
        kind = type(target) if isinstance(target, nn.Module) else getattr(target, "__code__", None)
        return self._entries.get(kind) or self._entries.setdefault(kind, new_entry(target))

    def __call__(self, frame: DynamoFrameType, graph: CacheEntry | None, state: dict[str, Any]) -> ConvertFrameReturn:
        code = frame.f_code
        whole_call = is_entry(code)
        if dynamo_config.disable or count_dispatch_modes():
            return NOT_NOW_NOR_BELOW
        if not whole_call and (verdict := verdict_for(code, sys._getframe(1).f_code, self._stateful)) is not None:
            return verdict
        owner = owner_of(frame.f_locals)
        history = self._ownerless if owner is None else self._histories.setdefault(owner, _History())
        key = code, torch.is_grad_enabled()
        region = history.regions.get(key) or history.regions.setdefault(key, region_of(frame, owner))
        if region.is_stopped:
            return NOT_NOW
        if not history.initialised:
            history.initialised = True
            # Dynamo would initialise lazy modules itself, and then put the random state back.
            if owner is not None and any(map(nn.parameter.is_lazy, (*owner.parameters(), *owner.buffers()))):
                return NOT_NOW_NOR_BELOW
        lock = convert_frame.compile_lock
        waited = not lock.acquire(blocking=False) and lock.acquire()
        try:
            if whole_call and region.learn_of_latest_graph():
                cache_entries.wait_for_graph(code, self._backend, region.conversions[-1])
                raise LookAgain
            if whole_call and waited:
                raise LookAgain
            with warnings_as_set_by(self._debug), not_sampled(), collections_postponed():
                cause = self._cause(frame, history, region)
                if not self._admits(region, cause, owner):
                    return NOT_NOW
                run_dynamo = functools.partial(self._dynamo, frame, graph, Hooks(), state)
                return self._convert(frame, run_dynamo, state, history, region, cause)
        finally:
            lock.release()

    def _cause(self, frame: DynamoFrameType, history: _History, region: Region) -> Cause:
        if graphs := cache_entries.cached_graphs(frame.f_code, self._backend, region.conversions):
            return causes.why_unfit(graphs[0], frame.f_locals)
        other_mode = history.regions.get((frame.f_code, not torch.is_grad_enabled()))
        return causes.GRAD_MODE[torch.is_grad_enabled()] if other_mode and other_mode.has_graph else causes.FIRST_CALL

    def _admits(self, region: Region, cause: Cause, owner: nn.Module | None) -> bool:
        """Whether `region` may be exported once more. Frames nearer to a line that is to blame give up early."""
        # A number that has changed once becomes an input of the graph. What changes again is a record.
        if (
            region.exports_for(cause) > 1
            and not cause.of_tensor
            and self._stateful.add_from(cause.stack, self._model.root)
        ):
            return True
        if cause.hooked and region.exports_for(cause) > 1:
            self._model.leave_out(owner, cause.hooked, "its hooks keep changing")
        culprit = cause.source, cause.subject.rpartition(".")[2]
        if culprit not in self._blamed:
            if not region.is_at_limit(cause):
                if region.has_graph and region.exports_for(cause) + 1 == WARN_AT:
                    region.warn(cause)
                return True
            if region.has_graph:
                remark = region.limit_remark(cause)
                self._statistics.add_limit_reached(remark, region.call)
                if self._strict:
                    raise UnsupportedError(f"The export limit was reached. {remark.reason}, at {remark.source}.")
                region.warn(cause)
                if cause.source:
                    self._blamed.add(culprit)
        region.stop([])
        self._model.capture_parts()
        return False

    @in_one_chunk
    def _convert(
        self,
        frame: DynamoFrameType,
        run_dynamo: Callable[..., ConvertFrameReturn],
        state: dict[str, Any],
        history: _History,
        region: Region,
        cause: Cause,
    ) -> ConvertFrameReturn:
        code, scope, backend = frame.f_code, frame.f_locals, self._backend
        whole_call, owner = is_entry(code), owner_of(scope)
        if not self._codes:
            self._model.check_exclusions()
        self._model.keep_exclusions_out()
        self._codes[id(code)] = code
        backend.region, backend.cause, backend.exports = region.name, cause.text, []
        backend.ends_at_grad = False
        backend.is_whole_call, backend.is_fragment = whole_call, not whole_call or is_inner_call.get()
        resumed = code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
        known_breaks, start = len(graph_break_reasons), time.perf_counter()
        try:
            with (
                self._stateful.hidden_from_dynamo(),
                skip_rules.bookkeeping_hidden_from_dynamo(),
                after_tracing(code, backend.guard_frame_without_graph),
                dynamo_settings(
                    history.seen_sizes,
                    self._model.root,
                    called_module(frame) if whole_call else None,
                    unbroken=whole_call,
                ),
                symbolic_sizes(scope, self._model.root, resumed=resumed, resized=cause.is_inner_size),
            ):
                result = self._load_or_trace(frame, run_dynamo, state, history.seen_sizes)
        except exc.BackendCompilerFailed as failure:
            # Tracing lets some bad input through, such as mixed dtypes. Torch then has the better error.
            self.pending_breaks.add(record=functools.partial(_raise, failure.inner_exception), undo=region.resume)
            return NOT_NOW_NOR_BELOW
        except Exception as failure:
            return self._give_up(region, owner, failure)
        finally:
            backend.graphs, backend.hidden_subclasses = [], ()
            breaks = [causes.graph_break(b.reason, b.user_stack) for b in graph_break_reasons[known_breaks:]]
            del graph_break_reasons[known_breaks:]
        for export in backend.exports[:1]:  # Tracing is part of what an export costs.
            export.seconds += time.perf_counter() - start - sum(each.seconds for each in backend.exports)
        if result.guarded_code is None:
            return NOT_NOW if whole_call else result
        if backend.ends_at_grad:
            region.stop([])
            self._note_break(region, breaks[-1], region.resume)
            return NOT_NOW
        conversion = result.guarded_code.compile_id
        region.conversions.append(conversion)
        region.informed_threads = {threading.get_ident()}
        region.count(cause)
        region.has_graph |= bool(backend.exports)
        for remark in breaks[-1:]:
            self._note_break(
                region, remark, functools.partial(cache_entries.discard_graphs, [code], self._backend, [conversion])
            )
        return result

    def _load_or_trace(
        self, frame: DynamoFrameType, run_dynamo: Callable[..., ConvertFrameReturn], state: Any, sizes: SeenSizes
    ) -> ConvertFrameReturn:
        backend, scope, tensors = self._backend, frame.f_locals, tensors_of(frame.f_locals)
        # Dynamo passes over most frames that have no tensor in sight, more quickly than the cache could be asked.
        if not (backend.is_whole_call or tensors or owner_of(scope) is not None):
            return self._trace(run_dynamo, scope)
        entry = FrameEntry(frame, backend.exporter.options, sizes, [backend.is_fragment, self._stateful.names()])
        if any(map(is_subclass, tensors)):
            entry.give_up("it is given a tensor subclass")
        with entry.ahead_of_other_processes():
            if loaded := entry.load(backend.load, state):
                return wrap_guarded_code(loaded)
            with entry.recording():
                result = self._trace(run_dynamo, scope)
            if result.guarded_code and None not in backend.graphs:
                entry.store(result.guarded_code.code, backend.graphs[-1] if backend.graphs else None)
            return result

    def _trace(self, run_dynamo: Callable[[], ConvertFrameReturn], scope: Mapping[str, Any]) -> ConvertFrameReturn:
        """If that fails for a whole call that is given tensor subclasses, their own code may be why."""
        if not self._backend.is_whole_call:
            with handled_operators_stay_in_python():
                return run_dynamo()
        try:
            return run_dynamo()
        except exc.Unsupported:
            if not (classes := {type(x) for x in tensors_of(scope) if is_subclass(x)}):
                raise
        self._backend.hidden_subclasses = classes
        with traced_as_plain(classes):
            return run_dynamo()

    def _give_up(self, region: Region, owner: nn.Module | None, failure: Exception) -> ConvertFrameReturn:
        """Let the frame run in Python. If the user's code is at fault, it raises there what eager raises."""
        region.stop([] if owner is None else hook_tables(owner))
        remark = failure.remark if isinstance(failure, KnownBreak) else causes.failure_to_trace(failure)
        if isinstance(failure, (KnownBreak, *UNTRACEABLE)):
            self._note_break(region, remark, region.resume)
            return NOT_NOW
        self._model.capture_parts()
        fallback = Fallback(region.name, f"Dynamo failed to trace it: {remark.reason}", remark.source or region.source)
        self.pending_breaks.add(record=functools.partial(self._report_failure, region, fallback), undo=region.resume)
        return NOT_NOW_NOR_BELOW

    def _note_break(self, region: Region, remark: Remark, undo: Callable[[], None]) -> None:
        self._model.capture_parts()
        record = functools.partial(self._statistics.add_graph_break, remark, region.call)
        self.pending_breaks.add(record=record, undo=undo)

    def _report_failure(self, region: Region, fallback: Fallback) -> None:
        self._statistics.add_interruption(Remark(fallback.reason, fallback.source, cures.OTHERWISE), region.call)
        self._statistics.add_left_in_torch(fallback)
        message = f"{fallback.op} ({fallback.source}) runs in torch. {fallback.reason}"
        if self._strict:
            raise UnsupportedError(message)
        with warnings_as_set_by(self._debug):
            warnings.warn(f"{message}. The modules that it calls are exported one by one.", ORTWarning, stacklevel=1)


def _raise(error: Exception) -> NoReturn:
    raise error
