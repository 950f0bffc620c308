"""Compares a plan with torch on its first call, for hardware that the test suite has not seen."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ort_strategy.diagnostics.profiling import not_sampled
from ort_strategy.options import Options
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.plan import Plan, Stage
from ort_strategy.runtime.session import RunError
from ort_strategy.runtime.sizes import Bindings
from ort_strategy.runtime.sketches import Sketch

_MOVEMENTS_ALLOWED = 4

Sketches = Mapping[int, Sketch]
"""Of the outputs that are compared, by their positions."""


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
    order, so they get the same ones from the same state of the generators. Only one run's outputs exist at a time.
    """

    def __init__(
        self,
        plan: Plan,
        options: Options,
        reference: Reference,
        on_difference: Callable[[str], None],
        stages: Sequence[Stage] = (),
    ) -> None:
        super().__init__(plan, options, stages=stages)
        self._options, self._reference, self._on_difference, self._stages = options, reference, on_difference, stages
        self._on_ort, self.run = self.run, self._run_both

    def _run_both(self, arguments: list[Any], bindings: Bindings) -> Any:
        on_ort, in_torch = self._on_ort, Executor(self._reference.plan, self._options, stages=self._stages).run
        sizes, rewind = dict(bindings), _rewinding(self.plan.device)

        def torchs_sketches(inputs: Sequence[Any]) -> Sketches:
            rewind()
            return self._sketches(self._gathered(in_torch(list(inputs), dict(sizes))))

        with not_sampled():  # Its work is not the step's.
            expected = torchs_sketches(arguments)
        rewind()
        try:
            outputs = self._gathered(on_ort(list(arguments), bindings))
        except RunError as error:
            difference: str | None = f"it failed where torch did not: {error}"
        else:
            with not_sampled():
                actual = self._sketches(outputs)
                if not self._difference(actual, expected, expected):
                    self.run = on_ort
                    arguments.clear()
                    return self._as_a_run_gives(outputs)
                del outputs
                # A deep network amplifies rounding. So see how far torch's own results move with the inputs' last bits.
                moved = torchs_sketches(_perturbed(arguments, self._reference.epsilon))
                difference = self._difference(actual, expected, moved)
        if difference:
            self._on_difference(difference)
            self.sessions = 0
        self.run = in_torch if difference else on_ort
        rewind()
        return self.run(arguments, bindings)

    def _gathered(self, found: Any) -> list[Any]:
        if not self._stages:
            return list(found)
        outputs: list[Any] = [None] * len(self.plan.outputs)
        for stage, values in zip(self._stages, found, strict=True):
            for position, value in zip(stage.outputs, values, strict=True):
                outputs[position] = value
        return outputs

    def _as_a_run_gives(self, outputs: list[Any]) -> Any:
        # Autograd copies a gradient that anything else still holds.
        ready = deque([outputs[position] for position in stage.outputs] for stage in self._stages)
        return (ready.popleft() for _ in self._stages) if self._stages else outputs

    def _sketches(self, outputs: Sequence[Any]) -> Sketches:
        return {position: Sketch.of(outputs[position]) for position in self._reference.compared}

    def _difference(self, actual: Sketches, expected: Sketches, moved: Sketches) -> str | None:
        epsilon = self._reference.epsilon
        # A gradient that is zero on paper is all rounding, of terms about as large as the other outputs.
        sizes = [each.size for each in expected.values() if each.is_inexact]
        noise = 8 * epsilon * statistics.median_low(sizes) if sizes else 0.0
        for position, theirs in expected.items():
            if difference := _compare(actual[position], theirs, moved[position], math.sqrt(epsilon), noise):
                return f"output {position} {difference}"
        return None


def _rewinding(device: torch.device) -> Callable[[], None]:
    """A function that puts the random generators back as they are now."""
    generators = [torch.default_generator]
    generators += [] if device.index is None else [torch.cuda.default_generators[device.index]]
    states = [generator.get_state() for generator in generators]

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return rewind


def _perturbed(arguments: Sequence[Any], epsilon: float) -> list[Any]:
    def perturb(x: Tensor) -> Tensor:
        generator = torch.Generator(x.device).manual_seed(x.numel())
        return torch.empty_like(x).uniform_(-epsilon, epsilon, generator=generator).mul_(x.nan_to_num(0, 0, 0)).add_(x)

    is_real = [isinstance(x, Tensor) and x.is_floating_point() and x.layout is torch.strided for x in arguments]
    return [perturb(x) if real else x for x, real in zip(arguments, is_real, strict=True)]


def _compare(actual: Sketch, expected: Sketch, moved: Sketch, tolerance: float, noise: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, and torch's has {list(expected.shape)}"
    error = actual.distance(expected)
    allowed = _MOVEMENTS_ALLOWED * moved.distance(expected) if moved.shape == expected.shape else 0.0
    if not expected.is_inexact:
        # Rounding may tip a rare comparison or tie the other way.
        return f"differs from torch's in {error:.1%} of its elements" if error > tolerance + allowed else None
    if not torch.equal(actual.non_finite, expected.non_finite):
        return "has infinities or NaNs where torch's has other values"
    is_off = error > tolerance * expected.size + noise + allowed
    return f"is off by {error:.2g} where torch's is of size {expected.size:.2g}" if is_off else None
