"""Capturing the modules of a model in place, in a way that can be undone."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.diagnostics.statistics import note_part_of, statistics_of
from ort_strategy.dynamo.call_hooks import CallHook, active_tracer
from ort_strategy.dynamo.calls import Tracer
from ort_strategy.dynamo.methods import StandIn
from ort_strategy.dynamo.model import ModuleTest
from ort_strategy.options import Options
from ort_strategy.torch_compat.dynamo import untraced
from ort_strategy.torch_compat.modules import Outline

_TRACERS = WeakIdKeyDictionary()


class CapturedTree:
    """From now until `restore()`, the outermost call of `root` or of any module under it runs on ONNX Runtime.

    Pickles, copies and `state_dict` stay those of the plain model. Graphs and statistics live as long as `root`, so a
    later `CapturedTree` with equal options exports nothing again. As a context manager, it restores on exit.

    Args:
        leave_out: Says which modules stay in torch with all under them, besides those that `options` exclude.
        look_through: Asked at each outermost call. If it is true, the module itself runs in Python, and the calls of
            its children count as outermost.
    """

    def __init__(
        self,
        root: nn.Module,
        options: Options,
        *,
        leave_out: ModuleTest | None = None,
        look_through: ModuleTest | None = None,
    ) -> None:
        self.root = root
        self._leave_out = leave_out
        self._look_through = look_through
        tracers: dict[Options, Tracer] = _TRACERS.setdefault(root, {})
        self.tracer = tracers.get(options) or tracers.setdefault(options, Tracer(root, options, statistics_of(root)))
        self.tracer.sampler.answers_for_steps = True
        self._outline: Outline | None = None
        self._call_hooks: list[CallHook] = []
        self.refresh()

    def refresh(self) -> None:
        """Capture the modules that were added since the last time, and let go of those that were removed."""
        if self._outline is not None and not self._outline.is_stale():
            return
        self.restore()
        self._outline = Outline(self.root)
        for module in self._outline.modules:
            self._call_hooks.append(CallHook.of(module))
            self._call_hooks[-1].trees.append(self)
            note_part_of(module, self.tracer.statistics)
        for module in self.tracer.model.find_exclusions(self._leave_out):
            CallHook.of(module).show_to_dynamo()

    def restore(self) -> None:
        self._outline = None
        while self._call_hooks:
            self._call_hooks.pop().leave(self)

    def capturing(self, method: str) -> StandIn:
        """Capture this method of the root as a whole, such as a training step, unless its caller is captured."""

        @untraced
        def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or active_tracer.get() is not None:
                return function(*args, **kwargs)
            return self.tracer.call(function, args, kwargs)

        return StandIn(self.root, method, call)

    def looks_through(self, module: nn.Module) -> bool:
        return self._look_through is not None and self._look_through(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()
