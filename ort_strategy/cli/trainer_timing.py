"""Turns every `Trainer` of a process into one that times a few steps and writes nothing the user would keep."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from importlib import import_module
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

import ort_strategy
from ort_strategy.cli.measurement import Measurement
from ort_strategy.diagnostics.statistics import PROCESS


def concluded(measurement: Measurement) -> Measurement:
    return replace(measurement, ort_calls=PROCESS.ort_calls, report=str(ort_strategy.report()))


def clock() -> float:
    """The time once a GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()


def instrument(
    package: ModuleType, *, use_ort: bool, steps: int, scratch: Path, finish: Callable[[Measurement], None]
) -> None:
    """Change `package.Trainer` so that `fit` calls `finish` after `steps` steps, or when it ends."""
    initialize, save_checkpoint = package.Trainer.__init__, package.Trainer.save_checkpoint

    class ScratchLogger(import_module(f"{package.__name__}.loggers.logger").DummyLogger):  # type: ignore[misc]
        save_dir = log_dir = str(scratch)

    class Stopwatch(_Stopwatch, package.Callback):  # type: ignore[name-defined]
        pass

    @wraps(initialize)
    def initialize_for_timing(trainer: Any, **arguments: Any) -> None:
        start = perf_counter()
        callbacks = arguments.get("callbacks") or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        stopwatch = Stopwatch(package, steps, finish)
        options = options_of([arguments.get("strategy"), *callbacks])
        arguments.update(
            strategy=ort_strategy.ORTStrategy(options) if use_ort else "auto",
            callbacks=[stopwatch, *(callback for callback in callbacks if not _is_ours(callback))],
            devices=1,
            num_nodes=1,
            default_root_dir=scratch,
            profiler=None,
        )
        if arguments.get("logger") is not False and not arguments.get("barebones"):
            arguments["logger"] = ScratchLogger()
        initialize(trainer, **arguments)
        stopwatch.measurement.other_seconds += perf_counter() - start

    @wraps(save_checkpoint)
    def save_only_to_scratch(trainer: Any, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        if Path(filepath).is_relative_to(scratch):  # The Tuner reads its own checkpoint back.
            save_checkpoint(trainer, filepath, *args, **kwargs)

    package.Trainer.__init__, package.Trainer.save_checkpoint = initialize_for_timing, save_only_to_scratch


def options_of(parts: list[Any]) -> Any:
    """The script's own settings, if it already uses this package."""
    return next((part.options for part in parts if _is_ours(part) and hasattr(part, "options")), None)


def _is_ours(part: object) -> bool:
    return any(base.__module__.partition(".")[0] == "ort_strategy" for base in type(part).__mro__)


class _Stopwatch:
    """The hooks of a callback, for either package's `Callback`."""

    def __init__(self, package: ModuleType, steps: int, finish: Callable[[Measurement], None]) -> None:
        self.measurement = Measurement()
        self._checkpoint = package.callbacks.Checkpoint
        self._steps = steps
        self._finish = finish
        self._start = 0.0
        self._exports = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Only now are the callbacks complete: the model and the Trainer may have added their own."""
        kept = (other for other in trainer.callbacks if not (isinstance(other, self._checkpoint) or _is_ours(other)))
        trainer.callbacks = [self, *kept]

    def on_train_batch_start(self, *_: Any) -> None:
        self._exports = len(PROCESS.exports)
        self._start = clock()

    def on_validation_batch_start(self, *_: Any) -> None:
        self._start = clock()

    def on_validation_batch_end(self, *_: Any) -> None:
        self.measurement.other_seconds += clock() - self._start

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self.measurement.add_step(clock() - self._start, len(PROCESS.exports) > self._exports)
        if len(self.measurement.steps) == self._steps:
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._finish(concluded(self.measurement))
