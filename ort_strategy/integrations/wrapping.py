"""What `ORTStrategy` and `ORTCallback` do to a model."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from torch import nn

from ort_strategy.diagnostics.progress import announce_exports
from ort_strategy.diagnostics.statistics import statistics_of
from ort_strategy.dynamo.methods import StandIn
from ort_strategy.dynamo.sizes import symbolic_integers
from ort_strategy.dynamo.tree import CapturedTree
from ort_strategy.errors import ORTWarning, UnsupportedError
from ort_strategy.integrations.bookkeeping import (
    LIGHTNING_MODULES,
    is_metric,
    is_redirected,
    keep_bookkeeping_in_python,
)
from ort_strategy.integrations.optimizers import fuse_if_stock
from ort_strategy.options import Options
from ort_strategy.runtime.arena import give_memory_back

# Where Dynamo finds `global_step` and `current_epoch`, and the index of the batch in a captured step.
_COUNTERS = (r".*\.fit_loop\..*\.(completed|processed)$",)
_BATCH_INDEX = (r"L\['args'\]\[1\]$", r"L\['batch_idx'\]$")
_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


class Wrapping:
    """Runs the steps of a LightningModule on ONNX Runtime, until `undo()`.

    Only steps are captured. What hooks and callbacks do with the model in between (a summary, a few samples, an
    export) happens too seldom to repay an export, and stays plain torch.
    """

    def __init__(self, module: Any, options: Options) -> None:
        # Other devices that ONNX Runtime lacks train in torch, but this one needs a strategy of its own.
        if module.trainer.strategy.root_device.type == "xla":
            raise UnsupportedError('ONNX Runtime cannot train on XLA devices. Pass accelerator="cpu".')
        self.module = module
        self.options = options
        self._step: ExitStack | None = None
        self._training = False
        self._calls_forward = _calls_own_forward(type(module))
        self._counters = symbolic_integers(_COUNTERS + _BATCH_INDEX * (options.capture == "step"))
        _drop_torch_compile(module)
        keep_bookkeeping_in_python()
        self._tree = self._capture(options)
        self._unfusers = [fuse_if_stock(optimizer) for optimizer in module.trainer.optimizers]
        announce_exports(statistics_of(module), module.print)

    def begin_step(self, training: bool = False) -> None:
        self.end_step()
        self._tree.refresh()  # A hook may have replaced a child.
        self._step, self._training = ExitStack(), training
        self._step.enter_context(self._counters)
        if training and self.options.capture == "step":
            self._step.enter_context(self._tree.capturing("training_step"))
            return
        if training and (sampler := self._tree.tracer.sampler).is_step_due():
            self._step.enter_context(StandIn(self.module, "training_step", sampler.sample_step))
        if self._calls_forward:
            self._step.enter_context(self._tree.capturing("forward"))

    def end_step(self) -> None:
        if self._step is not None:
            self._step.close()
        self._step = None

    @contextmanager
    def step(self, training: bool = False) -> Iterator[None]:
        """A step, or a backward pass: activation checkpointing calls modules there too."""
        if self._step is not None:
            yield
            return
        self.begin_step(training)
        try:
            yield
        finally:
            self.end_step()

    @contextmanager
    def aside(self, options: Options | None) -> Iterator[None]:
        """An extra training step, with other options or, for `None`, in plain torch."""
        tree, interrupted, training = self._tree, self._step is not None, self._training
        self.end_step()
        try:
            if options is None:
                yield
            else:
                with self._capture(options) as self._tree, self.step(training=True):
                    yield
        finally:
            self._tree = tree
            if interrupted:
                self.begin_step(training)

    def undo(self) -> None:
        self.end_step()
        self._tree.restore()
        while self._unfusers:
            self._unfusers.pop()()
        announce_exports(statistics_of(self.module), None)
        give_memory_back(self.module.parameters())

    def _capture(self, options: Options) -> CapturedTree:
        return CapturedTree(self.module, options, leave_out=is_metric, look_through=self._runs_in_python)

    def _runs_in_python(self, module: nn.Module) -> bool:
        return self._step is None or is_redirected(module)


def _calls_own_forward(module_type: type) -> bool:
    """`self.forward(x)`, unlike `self(x)`, is no call of a module: each layer under it would be a graph of its own."""
    classes = [base for base in module_type.__mro__ if not base.__module__.startswith(("torch.", *LIGHTNING_MODULES))]
    methods = [member for base in classes for name, member in vars(base).items() if name != "forward"]
    return any(isinstance(method, FunctionType) and "forward" in method.__code__.co_names for method in methods)


def _drop_torch_compile(module: Any) -> None:
    """Undo what the Trainer does to the result of `torch.compile(module)`. It does it again on every run."""
    context, module._compiler_ctx = module._compiler_ctx, None
    if context is not None:
        warnings.warn("torch.compile has no effect here: ONNX Runtime takes its place.", ORTWarning, stacklevel=1)
        for name in _COMPILED_METHODS:
            setattr(module, name, inspect.unwrap(context[f"original_{name}"], stop=inspect.ismethod))
