"""Comparing a training step on ONNX Runtime with the same step in eager."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ort_strategy.callbacks.capture import find_wrapping
from ort_strategy.callbacks.dry_run import dry_run, run_step, takes_iterator
from ort_strategy.errors import UnsupportedError
from ort_strategy.integrations.lightning_base import Callback
from ort_strategy.integrations.sharding import sharded_parameters
from ort_strategy.integrations.wrapping import Wrapping

# A gradient that is zero but for rounding, such as a key's bias, is judged against this share of the largest one.
_NOISE_FLOOR = 0.01


@dataclasses.dataclass(frozen=True)
class _Outcome:
    loss: Tensor | None
    gradients: dict[str, Tensor | None]
    drew_random_numbers: bool


class ParityCheck(Callback):
    """Every so often, runs the coming step once more on ONNX Runtime and once in eager, and compares the two.

    The run itself is as it would be without this callback: its weights, gradients, buffers, metrics and random state.

    Args:
        every_n_steps: The number of training batches from one check to the next. The first batch is checked.
        tolerance: The largest error allowed, relative to the norm of eager's loss or gradient. By default 1e-3, or
            5e-2 in half precision.
        strict: Whether a difference raises `RuntimeError`. If not, it warns.
    """

    def __init__(self, every_n_steps: int = 100, tolerance: float | None = None, strict: bool = True) -> None:
        if every_n_steps < 1:
            raise ValueError(f"every_n_steps must be 1 or more, not {every_n_steps}.")
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"tolerance must be 0 or more, not {tolerance}.")
        self.every_n_steps = every_n_steps
        self.tolerance = tolerance
        self.strict = strict
        self.errors: list[float] = []
        """The largest relative error that each check found."""
        self._steps = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._steps = 0
        if find_wrapping(trainer) is None:
            raise UnsupportedError('ParityCheck has nothing to compare: it needs strategy="ort" or an ORTCallback.')
        if takes_iterator(pl_module):
            raise UnsupportedError("ParityCheck cannot work with dataloader_iter: the step would use up batches.")
        if sharded_parameters(pl_module):
            raise UnsupportedError("ParityCheck cannot work with sharded parameters. Check the model on one device.")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        due, self._steps = self._steps % self.every_n_steps == 0, self._steps + 1
        if not due or (wrapping := find_wrapping(trainer)) is None:
            return
        errors = _compare(*_run_both(trainer, wrapping, batch, batch_idx))
        self.errors.append(max(errors.values()))
        for logger in trainer.loggers:
            logger.log_metrics({"ort/parity_error": self.errors[-1]}, step=trainer.global_step)

        tolerance = self.tolerance if self.tolerance is not None else _default_tolerance(trainer, pl_module)
        differing = [f"{what} by {error:.2g}" for what, error in errors.items() if error > tolerance]
        if differing:
            more = f", and {len(differing) - 2} more" if len(differing) > 2 else ""
            message = (
                f"At step {trainer.global_step}, ONNX Runtime differs from eager in {', in '.join(differing[:2])}"
                f"{more}. The tolerance is {tolerance:g}. `Options(exclude=[name])` leaves a submodule in torch."
            )
            if self.strict:
                raise RuntimeError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _run_both(trainer: Any, wrapping: Wrapping, batch: Any, batch_idx: int) -> tuple[_Outcome, _Outcome]:
    with wrapping.aside(None):
        eager = _run(trainer, wrapping.module, batch, batch_idx)
    # Only torch's generator gives eager's masks. A step that draws nothing is checked with the run's own graphs.
    options = dataclasses.replace(wrapping.options, torch_rng=True) if eager.drew_random_numbers else wrapping.options
    with wrapping.aside(options):
        return eager, _run(trainer, wrapping.module, batch, batch_idx)


def _run(trainer: Any, module: Any, batch: Any, batch_idx: int) -> _Outcome:
    with dry_run(trainer, module):
        before = _random_state(module.device)
        result = run_step(trainer, module, batch, batch_idx)
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if loss is not None and loss.requires_grad:
            loss.sum().backward()
        gradients = {name: weight.grad for name, weight in module.named_parameters()}
        return _Outcome(loss, gradients, drew_random_numbers=not before.equal(_random_state(module.device)))


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _compare(eager: _Outcome, ort: _Outcome) -> dict[str, float]:
    """Relative errors, of the loss and then of each gradient in the order of the parameters."""
    largest = max((_norm(gradient) for gradient in eager.gradients.values() if gradient is not None), default=0.0)
    errors = {"the loss": _error(eager.loss, ort.loss, floor=_NOISE_FLOOR)}
    for name, gradient in eager.gradients.items():
        errors[f"the gradient of {name}"] = _error(gradient, ort.gradients[name], floor=_NOISE_FLOOR * largest)
    return errors


def _error(expected: Tensor | None, actual: Tensor | None, floor: float) -> float:
    if expected is None or actual is None:
        return 0.0 if expected is actual else math.inf
    expected, actual = expected.detach().to_dense(), actual.detach().to_dense()
    if not expected.isfinite().equal(actual.isfinite()):
        return math.inf
    difference, scale = _norm(actual - expected), max(_norm(expected), floor)
    return difference / scale if scale else (math.inf if difference else 0.0)


def _norm(tensor: Tensor) -> float:
    """Of the finite part: a run that diverges on both sides is no difference between them."""
    return float(torch.linalg.vector_norm(tensor.to_dense().abs().nan_to_num(0.0, 0.0), dtype=torch.float64))


def _default_tolerance(trainer: Any, module: Any) -> float:
    in_half = "16" in trainer.precision or any(weight.element_size() == 2 for weight in module.parameters())
    return 5e-2 if in_half else 1e-3
