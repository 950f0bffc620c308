"""Compares a plan with torch on its first call, for hardware that the test suite has not seen."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.options import Options
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.plan import Plan
from ort_strategy.runtime.session import RunError
from ort_strategy.runtime.sizes import Bindings


@dataclass(frozen=True)
class Reference:
    """The same graph with every operator in torch."""

    plan: Plan
    compared: tuple[int, ...]
    """The positions of the outputs that two runs must agree on."""
    epsilon: float
    """The spacing of the coarsest numbers that the graph computes with."""


class ComparedExecutor(Executor):
    """Runs both plans on the first call, and from then on the one that has earned it.

    Plans are pure: changes in place are applied outside them, once. Both draw their random numbers in torch, in one
    order, so they get the same ones from the same state of the generators.
    """

    def __init__(
        self, plan: Plan, options: Options, reference: Reference, on_difference: Callable[[str], None]
    ) -> None:
        super().__init__(plan, options)
        self._options, self._reference, self._on_difference = options, reference, on_difference
        self._on_ort, self.run = self.run, self._run_both

    def _run_both(self, arguments: list[Any], bindings: Bindings) -> list[Any]:
        device, on_ort, in_torch = self.plan.device, self._on_ort, Executor(self._reference.plan, self._options).run
        failure, actual = None, []
        with torch.random.fork_rng([] if device.index is None else [device]):
            try:
                actual = on_ort(list(arguments), dict(bindings))
            except RunError as error:
                failure = f"it failed where torch did not: {error}"
        expected = in_torch(arguments, bindings)
        if difference := failure or self._difference(actual, expected):
            self._on_difference(difference)
            self.run, self.sessions = in_torch, 0
            return expected
        self.run = on_ort
        return actual

    def _difference(self, actual: Sequence[Any], expected: Sequence[Any]) -> str | None:
        pairs = {position: (actual[position], expected[position]) for position in self._reference.compared}
        epsilon = self._reference.epsilon
        # A gradient that is zero on paper is all rounding, of terms about as large as the other outputs.
        sizes = [_size(theirs) for _, theirs in pairs.values() if theirs.is_floating_point()]
        noise = 8 * epsilon * statistics.median_low(sizes) if sizes else 0.0
        for position, (ours, theirs) in pairs.items():
            if difference := _compare(ours, theirs, math.sqrt(epsilon), noise):
                return f"output {position} {difference}"
        return None


def _compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, noise: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, and torch's has {list(expected.shape)}"
    # Some kernels of torch's return their statistics in a wider dtype than was traced.
    actual, expected = actual.to_dense(), expected.to_dense().to(actual.dtype)
    if not (expected.is_floating_point() or expected.is_complex()):
        # Rounding may tip a rare comparison or tie the other way.
        unequal = int((actual != expected).sum())
        return f"differs from torch's in {unequal} elements" if unequal > tolerance * expected.numel() else None
    special = ~(actual.isfinite() & expected.isfinite())
    if not torch.allclose(actual[special], expected[special], equal_nan=True):
        return "has infinities or NaNs where torch's has other values"
    error, size = _size(actual - expected), _size(expected)
    return f"is off by {error:.2g} where torch's is of size {size:.2g}" if error > tolerance * size + noise else None


def _size(x: torch.Tensor) -> float:
    """The root mean square of the finite elements."""
    finite = x.to_dense().abs().nan_to_num(0.0, 0.0)
    return float(torch.linalg.vector_norm(finite, dtype=torch.float64)) / math.sqrt(max(x.numel(), 1))
