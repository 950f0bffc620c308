"""Runs contenders against each other on one case."""

import copy
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

import ort_strategy
from benchmarks import worker
from benchmarks.cases import Case, switch_dropout_off
from benchmarks.contenders import EAGER, ORT, Contender, turns

GRADIENT_TOLERANCE = 1e-4
ROUNDS = 21
ROUND_SECONDS = 0.4


@dataclass
class Result:
    """What one contender took."""

    cold_seconds: float
    warm_seconds: float | None = None
    added_bytes: int = 0
    rounds: list[float] = field(default_factory=list)
    """The step time in each round."""

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.rounds)

    def speed_ratios(self, other: "Result") -> list[float]:
        """Its speed over `other`'s in each round."""
        return [theirs / ours for ours, theirs in zip(self.rounds, other.rounds, strict=True)]


Results = dict[Contender, Result]


def race(case: Case, contenders: Sequence[Contender], *, rounds: int = ROUNDS, warm: bool = False) -> Results:
    results: Results = {}
    with worker.fresh_processes(contenders) as (processes, caches):
        for each in contenders:
            results[each] = Result(processes[each](worker.start, case, each))
        take_turns(processes, results, rounds)
        for each in contenders:
            results[each].added_bytes = processes[each](worker.added_bytes)
            if warm and each != EAGER:
                with worker.fresh_process(caches[each]) as process:
                    results[each].warm_seconds = process(worker.start, case, each)
    return results


def take_turns(processes: Mapping[Contender, worker.Process], results: Results, rounds: int) -> None:
    """Only one process works at any time."""
    for each in turns(list(processes), rounds):
        results[each].rounds.append(processes[each](worker.step_seconds, ROUND_SECONDS))


def checked_gradient_error(case: Case) -> float:
    """The relative distance of ORT's gradients from eager's. Raises if it is too large, or if ORT did not run."""
    with tempfile.TemporaryDirectory() as caches, worker.fresh_process(Path(caches)) as process:
        error: float = process(_gradient_error, case)
    if not error <= GRADIENT_TOLERANCE:
        raise SystemExit(f"{case}: the gradients differ from eager's by {error:.1e}")
    return error


def _gradient_error(case: Case) -> float:
    eager, batches = case.build()
    switch_dropout_off(eager)
    wrapped = ORT.wrap(copy.deepcopy(eager))
    for model in (eager, wrapped):
        for batch in batches:
            model(*batch)[0].backward()
    if not ort_strategy.report(wrapped).ort_calls:
        raise RuntimeError(f"{case} did not run on ONNX Runtime")
    expected, actual = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (eager, wrapped))
    return float((actual - expected).norm() / expected.norm())
