"""ONNX Runtime under a strategy other than "ort"."""

from collections.abc import Mapping
from typing import Any

from ort_strategy.compiler.registrations import Registrations
from ort_strategy.errors import UnsupportedError
from ort_strategy.integrations.lightning_base import Callback
from ort_strategy.integrations.sharding import tensor_parallel_parameters
from ort_strategy.integrations.strategy import ORTStrategy
from ort_strategy.integrations.wrapping import Wrapping
from ort_strategy.options import Options, as_options


def _obstacle(strategy: Any) -> str | None:
    if any(base.__name__ == "FSDPStrategy" for base in type(strategy).__mro__):
        return (
            "FSDPStrategy: it replaces the parameters with views of a flat buffer. Use ModelParallelStrategy and "
            "fully_shard"
        )
    if getattr(strategy, "zero_stage_3", False):
        return (
            "stage 3 of DeepSpeedStrategy: it gathers and frees the parameters around every layer. Use stage 2, or "
            "ModelParallelStrategy and fully_shard"
        )
    return None


class ORTCallback(Callback):
    """Does to the model what `strategy="ort"` does, and leaves the rest to the Trainer's own strategy.

    Args:
        options: How the model is captured and run.
    """

    def __init__(self, options: Options | Mapping[str, Any] | None = None) -> None:
        self.options = as_options(options)
        self.wrapping: Wrapping | None = None
        self._has_own_options = options is not None
        self._registrations = Registrations()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if obstacle := _obstacle(trainer.strategy):
            raise UnsupportedError(f"ORTCallback cannot work with {obstacle}.")
        if sum(isinstance(callback, ORTCallback) for callback in trainer.callbacks) > 1:
            raise UnsupportedError("ORTCallback cannot work with a second ORTCallback. Keep one.")
        if isinstance(trainer.strategy, ORTStrategy) and self._has_own_options:
            raise UnsupportedError("ORTCallback's options cannot work with ORTStrategy. Give them to the strategy.")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unwrap()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._unwrap()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.wrapping:
            self.wrapping.begin_step(training=True)

    def _wrap(self, trainer: Any, pl_module: Any) -> None:
        """Not in `setup`, which comes before `configure_model` has built and sharded the model."""
        if self.wrapping or isinstance(trainer.strategy, ORTStrategy):
            return
        if names := tensor_parallel_parameters(pl_module):
            raise UnsupportedError(
                f"ORTCallback cannot work with tensor parallelism: {names[0]} is still a DTensor when it is used. "
                "Shard with fully_shard alone."
            )
        self.wrapping = Wrapping(pl_module, self.options)

    def _unwrap(self) -> None:
        if self.wrapping:
            self.wrapping.undo()
        self.wrapping = None

    def _begin_step(self, *args: Any, **kwargs: Any) -> None:
        if self.wrapping:
            self.wrapping.begin_step()

    def _end_step(self, *args: Any, **kwargs: Any) -> None:
        if self.wrapping:
            self.wrapping.end_step()

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _wrap
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_step
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_step


def find_wrapping(trainer: Any) -> Wrapping | None:
    """What runs the model on ONNX Runtime, from the start of a run to its end."""
    owners = [owner for owner in (trainer.strategy, *trainer.callbacks) if isinstance(owner, ORTStrategy | ORTCallback)]
    return next(filter(None, (vars(owner).get("wrapping") for owner in owners)), None)
