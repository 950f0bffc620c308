"""Compares a plan with torch on its first call, for hardware that the test suite has not seen."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ort_strategy.diagnostics.profiling import not_sampled
from ort_strategy.options import Options
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.plan import Plan
from ort_strategy.runtime.session import RunError
from ort_strategy.runtime.sizes import Bindings

_MOVEMENTS_ALLOWED = 4
_PIECE = 2**24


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
        given, sizes = list(arguments), dict(bindings)
        generators = [torch.default_generator]
        generators += [] if device.index is None else [torch.cuda.default_generators[device.index]]
        start = [generator.get_state() for generator in generators]

        def from_the_start(run: Callable[[list[Any], Bindings], list[Any]], inputs: list[Any]) -> list[Any]:
            with torch.random.fork_rng([] if device.index is None else [device]):
                for generator, state in zip(generators, start, strict=True):
                    generator.set_state(state)
                return run(inputs, dict(sizes))

        failure, actual = None, []
        try:
            actual = from_the_start(on_ort, list(given))
        except RunError as error:
            failure = f"it failed where torch did not: {error}"
        with not_sampled():  # Its work is not the step's, and it calls many operators for each output.
            expected = in_torch(arguments, bindings)
            difference = failure or self._difference(actual, expected, expected)
            if difference and not failure:
                # A deep network amplifies rounding. So see how far torch's own results move with the inputs' last bits.
                moved = from_the_start(in_torch, _perturbed(given, self._reference.epsilon))
                difference = self._difference(actual, expected, moved)
        if difference:
            self._on_difference(difference)
            self.run, self.sessions = in_torch, 0
            return expected
        self.run = on_ort
        return actual

    def _difference(self, actual: Sequence[Any], expected: Sequence[Any], moved: Sequence[Any]) -> str | None:
        epsilon, compared = self._reference.epsilon, self._reference.compared
        # A gradient that is zero on paper is all rounding, of terms about as large as the other outputs.
        sizes = [_size(expected[position]) for position in compared if expected[position].is_floating_point()]
        noise = 8 * epsilon * statistics.median_low(sizes) if sizes else 0.0
        for position in compared:
            if difference := _compare(actual[position], expected[position], moved[position], math.sqrt(epsilon), noise):
                return f"output {position} {difference}"
        return None


def _perturbed(arguments: Sequence[Any], epsilon: float) -> list[Any]:
    def perturb(x: Tensor) -> Tensor:
        generator = torch.Generator(x.device).manual_seed(x.numel())
        return torch.empty_like(x).uniform_(-epsilon, epsilon, generator=generator).mul_(x.nan_to_num(0, 0, 0)).add_(x)

    is_real = [isinstance(x, Tensor) and x.is_floating_point() and x.layout is torch.strided for x in arguments]
    return [perturb(x) if real else x for x, real in zip(arguments, is_real, strict=True)]


def _compare(actual: Tensor, expected: Tensor, moved: Tensor, tolerance: float, noise: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, and torch's has {list(expected.shape)}"
    has_moved = moved is not expected and moved.shape == expected.shape
    error = _distance(actual, expected)
    allowed = _MOVEMENTS_ALLOWED * _distance(moved, expected) if has_moved else 0.0
    if not _is_inexact(expected):
        # Rounding may tip a rare comparison or tie the other way.
        return f"differs from torch's in {error:.1%} of its elements" if error > tolerance + allowed else None
    for ours, theirs in _pieces(actual, expected):
        special = ~(ours.isfinite() & theirs.isfinite())
        if not torch.allclose(ours[special], theirs[special], equal_nan=True):
            return "has infinities or NaNs where torch's has other values"
    size = _size(expected)
    is_off = error > tolerance * size + noise + allowed
    return f"is off by {error:.2g} where torch's is of size {size:.2g}" if is_off else None


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _pieces(first: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Logits are too large for more temporaries of their size. torch may give statistics a wider dtype than traced."""
    for piece in zip(*(x.to_dense().flatten().split(_PIECE) for x in (first, *others)), strict=True):
        yield tuple(x.to(first.dtype) for x in piece)


def _distance(a: Tensor, b: Tensor) -> float:
    """The size of the difference, or for integers the share of elements that differ."""
    if _is_inexact(b):
        return _root_mean_square((x - y for x, y in _pieces(a, b)), a.numel())
    return sum(int((x != y).sum()) for x, y in _pieces(a, b)) / max(a.numel(), 1)


def _size(x: Tensor) -> float:
    return _root_mean_square((piece for (piece,) in _pieces(x)), x.numel())


def _root_mean_square(pieces: Iterable[Tensor], count: int) -> float:
    """Of the finite elements."""
    norms = (torch.linalg.vector_norm(x.abs().nan_to_num(0.0, 0.0), dtype=torch.float64) for x in pieces)
    return math.hypot(*map(float, norms)) / math.sqrt(max(count, 1))
