"""Intercepting the calls of a module without replacing it.

A call hook sits in the slot that `nn.Module.compile` uses, which pickles and copies leave out. It has three uses: to
start a capture (`CapturedTree`), to keep an excluded module out of graphs, and to give a module a graph of its own
when the code around it runs in Python, as a loop with a graph break in it does.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
import weakref
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import nn

from ort_strategy.diagnostics.profiling import on_purpose
from ort_strategy.dynamo.modes import reason_for_torch
from ort_strategy.errors import ORTWarning
from ort_strategy.torch_compat.dynamo import untraced
from ort_strategy.torch_compat.modules import uncompiled
from ort_strategy.torch_compat.private import current_graph_task_id, graph_break, set_eval_frame


class AnyTracer(Protocol):
    """What a hook asks of a `Tracer`."""

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def excludes(self, module: nn.Module) -> bool: ...


class AnyTree(Protocol):
    """What a hook asks of a `CapturedTree`."""

    @property
    def tracer(self) -> AnyTracer: ...

    def looks_through(self, module: nn.Module) -> bool: ...


_SLOT = "_compiled_call_impl"
_NOT_SCRIPTED = "__jit_ignored_attributes__"
_NO_HOOK = -1

# Before torch 2.12, Dynamo passes only constants to `_is_excluded`. A number could become an input of the graph.
_keys = map(str, itertools.count())
_shown: weakref.WeakValueDictionary[str, CallHook] = weakref.WeakValueDictionary()

active_tracer: ContextVar[AnyTracer | None] = ContextVar("active_tracer", default=None)
"""The tracer whose call is under way."""

is_inner_call = ContextVar("is_inner_call", default=False)
"""Whether the call under way comes from a captured module whose own code runs in Python."""

waiting_tracer: ContextVar[AnyTracer | None] = ContextVar("waiting_tracer", default=None)
"""The tracer for the modules that a method of an `ORTModule` calls."""


class CallHook:
    """What a module's `__call__` runs. Outside a capture and a `CapturedTree`, it is the plain call."""

    def __init__(self, host: nn.Module) -> None:
        self.host = host
        self.module = uncompiled(host)
        self.trees: list[AnyTree] = []
        self.permanent = False
        self.may_be_excluded = False
        self.key = next(_keys)
        self._attributes = {name: vars(host)[name] for name in (_SLOT, _NOT_SCRIPTED) if name in vars(host)}
        self._displaced = self._attributes.get(_SLOT)
        self._tracer_in_forward: weakref.ref[AnyTracer] | None = None

    @classmethod
    def of(cls, module: nn.Module) -> CallHook:
        """The call hook of `module`, put in now if it has none."""
        call_hook = vars(module).get(_SLOT)
        if not isinstance(call_hook, cls):
            call_hook = vars(module)[_SLOT] = cls(module)
            vars(module)[_NOT_SCRIPTED] = [*getattr(module, _NOT_SCRIPTED, ()), _SLOT]
        return call_hook

    def show_to_dynamo(self) -> None:
        """Dynamo goes straight to `forward` if a module has no hooks. This flag for a missing hook stops that."""
        self.may_be_excluded = True
        _shown[self.key] = self
        self.module._forward_hooks_with_kwargs[_NO_HOOK] = True

    def leave(self, tree: AnyTree) -> None:
        self.trees.remove(tree)
        if self.trees or self.permanent or vars(self.host).get(_SLOT) is not self:
            return
        self.module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)
        del vars(self.host)[_SLOT]
        del vars(self.host)[_NOT_SCRIPTED]
        vars(self.host).update(self._attributes)

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.may_be_excluded and _is_excluded(self.key):
                graph_break(msg="a module is excluded")
            return self.module._call_impl(*args, **kwargs)
        return self._enter(args, kwargs)

    @untraced
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        callback = set_eval_frame(None)
        try:
            if (tracer := self._choose_tracer(hook_is_on=bool(callback))) is not None:
                return tracer.call(self.module, args, kwargs)
            if active_tracer.get() is not None:
                with on_purpose() if reason_for_torch(kwargs) else contextlib.nullcontext():
                    return self.module._call_impl(*args, **kwargs)
        finally:
            set_eval_frame(callback)
        if self.trees:
            return self.module._call_impl(*args, **kwargs)
        return (self._displaced or self.host._call_impl)(*args, **kwargs)

    def _choose_tracer(self, *, hook_is_on: bool) -> AnyTracer | None:
        active = active_tracer.get()
        if active is not None and hook_is_on:
            return active
        if current_graph_task_id() != -1:  # Activation checkpointing must recompute as it computed.
            return self._tracer_in_forward() if self._tracer_in_forward else None
        if active is not None:
            tracer = None
        elif self.trees:
            tracer = None if self.trees[-1].looks_through(self.module) else self.trees[-1].tracer
        else:
            tracer = waiting_tracer.get()
        self._tracer_in_forward = weakref.ref(tracer) if tracer else None
        return tracer

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # nn.Module leaves the slot out of pickles and copies, but nn.LSTM and others override that.
        return type(None), ()


@torch.compiler.assume_constant_result
def _is_excluded(key: str) -> bool:
    if (tracer := active_tracer.get()) is None and _shown[key].trees:
        name = type(_shown[key].module).__name__
        warnings.warn(
            f"torch.compile takes {name} away from ONNX Runtime. Remove one of the two.", ORTWarning, stacklevel=1
        )
    return tracer is not None and tracer.excludes(_shown[key].module)
