"""Times a script that has a loop of its own, or that of the transformers Trainer, between optimizer steps."""

from collections.abc import Callable
from functools import wraps
from time import perf_counter
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

import ort_strategy
from ort_strategy.cli.measurement import Measurement
from ort_strategy.cli.trainer_timing import clock, concluded, options_of
from ort_strategy.diagnostics.statistics import PROCESS


class LoopTimer:
    """Calls `finish` after `steps` steps of the first optimizer, once Fabric or Accelerate is in use."""

    def __init__(self, *, use_ort: bool, steps: int, finish: Callable[[Measurement], None]) -> None:
        self._use_ort, self._steps, self._finish = use_ort, steps, finish
        self._measurement = Measurement()
        self._optimizer: object = None
        self._start: float | None = None
        self._exports = 0

    def instrument_fabric(self, package: ModuleType) -> None:
        initialize = package.Fabric.__init__

        @wraps(initialize)
        def initialize_for_timing(fabric: Any, **arguments: Any) -> None:
            self._begin()
            options = options_of([arguments.get("strategy")])
            strategy = ort_strategy.ORTFabricStrategy(options) if self._use_ort else "auto"
            initialize(fabric, **arguments | {"strategy": strategy, "devices": 1, "num_nodes": 1})

        package.Fabric.__init__ = initialize_for_timing

    def instrument_accelerate(self, package: ModuleType) -> None:
        prepare, backends = package.Accelerator.prepare_model, package.utils.DynamoBackend

        @wraps(prepare)
        def prepare_for_timing(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            self._begin()
            accelerator.state.dynamo_plugin.backend = backends.ONNXRT if self._use_ort else backends.NO
            return prepare(accelerator, *args, **kwargs)

        package.Accelerator.prepare_model = prepare_for_timing

    def end(self) -> None:
        """For a script with fewer steps than were asked for."""
        if self._measurement.steps:
            self._finish(concluded(self._measurement))

    def _begin(self) -> None:
        if self._start is None:
            self._start = perf_counter()
            register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: object, *_: Any) -> None:
        self._optimizer = self._optimizer or optimizer
        if optimizer is not self._optimizer or self._start is None:
            return
        self._measurement.add_step(clock() - self._start, len(PROCESS.exports) > self._exports)
        if len(self._measurement.steps) == self._steps:
            self.end()
        self._exports, self._start = len(PROCESS.exports), clock()
