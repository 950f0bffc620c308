"""What the strategies and `ORTCallback` do to a model."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import nn

from ort_strategy.compiler.capture.opaque import keep_in_python
from ort_strategy.compiler.capture.progress import announce_exports
from ort_strategy.compiler.capture.tree import CapturedTree
from ort_strategy.errors import ORTWarning
from ort_strategy.integrations.autoload import FABRIC_PACKAGES, TRAINER_PACKAGES
from ort_strategy.ledger import ledger_of
from ort_strategy.options import Options

_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


class Wrapping:
    """Runs the steps of a LightningModule on ONNX Runtime, until `undo()`.

    Only steps are captured. What hooks and callbacks do with the model in between (a summary, a few samples, an
    export) happens too seldom to repay an export, and stays plain torch.
    """

    def __init__(self, module: Any, options: Options) -> None:
        self.module = module
        self.options = options
        self._in_step = False
        _drop_torch_compile(module)
        keep_bookkeeping_in_python()
        self._tree = CapturedTree(module, options, leave_out=is_metric, look_through=self._runs_in_python)
        announce_exports(ledger_of(module), module.print)

    def begin_step(self) -> None:
        self._tree.refresh()  # A hook may have replaced a child.
        self._in_step = True

    def end_step(self) -> None:
        self._in_step = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """A step, or a backward pass: activation checkpointing calls modules there too."""
        if self._in_step:
            yield
            return
        self.begin_step()
        try:
            yield
        finally:
            self.end_step()

    def undo(self) -> None:
        self._tree.restore()
        announce_exports(ledger_of(self.module), None)

    def _runs_in_python(self, module: nn.Module) -> bool:
        return not self._in_step or is_redirected(module)


def is_redirected(module: nn.Module) -> bool:
    """To get a step past DDP's hooks, Lightning calls the model with the step in the place of `forward`."""
    forward = vars(module).get("forward")
    return isinstance(forward, FunctionType) and forward.__module__.startswith((*TRAINER_PACKAGES, *FABRIC_PACKAGES))


def is_metric(module: nn.Module) -> bool:
    """A metric branches on values and counts its calls, so it would be exported again and again, for no gain."""
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(module, torchmetrics.Metric | torchmetrics.MetricCollection)


def keep_bookkeeping_in_python() -> None:
    """Let captured code log. Tracing `self.log` would tie a graph to the state of the whole Trainer."""
    for package in filter(None, map(sys.modules.get, TRAINER_PACKAGES)):
        for method in ("log", "log_dict", "print"):
            keep_in_python(getattr(package.LightningModule, method))


def _drop_torch_compile(module: Any) -> None:
    """Undo what the Trainer does to the result of `torch.compile(module)`. It does it again on every run."""
    context, module._compiler_ctx = module._compiler_ctx, None
    if context is not None:
        warnings.warn("torch.compile has no effect here: ONNX Runtime takes its place.", ORTWarning, stacklevel=1)
        for name in _COMPILED_METHODS:
            setattr(module, name, inspect.unwrap(context[f"original_{name}"], stop=inspect.ismethod))
