"""Whole steps of the full-size models: `zero_grad`, forward, backward and AdamW, as a user writes them."""

import importlib
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ort_strategy
from benchmarks import worker
from benchmarks.cases import Case, switch_dropout_off
from benchmarks.contenders import EAGER, INDUCTOR, ORT, Contender
from benchmarks.race import Result, Results, take_turns
from ort_strategy.diagnostics.flops import operations

ROUNDS = 3
EAGER_FUSED, ORT_ALONE = Contender("eager, fused AdamW"), Contender("ORT, one thread")
ORT_UNSHARED = Contender("ORT, each block compiled")


@dataclass(frozen=True)
class Check:
    """The gradients' distances from eager's in float32, relative to their size, and what a step computes."""

    error: float
    eagers_error: float
    operations: float


@dataclass(frozen=True)
class StartUps:
    """The seconds of one round: eager's, ORT's without and with a cache, and AdamW's part of the last."""

    eager: float
    cold: float
    warm: float
    update: float


def race(name: str, contenders: Sequence[Contender], bfloat16: bool = False) -> tuple[Results, Check]:
    """With the `Check` of ORT."""
    with worker.fresh_processes(contenders) as (processes, _):
        return _race(name, processes, bfloat16, ROUNDS), processes[ORT](_check)


def race_unchecked(name: str, contenders: Sequence[Contender], rounds: int = ROUNDS) -> Results:
    with worker.fresh_processes(contenders) as (processes, _):
        return _race(name, processes, False, rounds)


def start_ups(name: str) -> StartUps:
    """One after the other, so that no other process holds memory meanwhile."""
    with tempfile.TemporaryDirectory() as caches:

        def start(contender: Contender) -> tuple[float, float]:
            with worker.fresh_process(Path(caches)) as process:
                return process(_start, name, contender, False), process(_first_update_seconds)

        (eager, _), (cold, _), (warm, update) = map(start, (EAGER, ORT, ORT))
    return StartUps(eager, cold, warm, update)


def _race(name: str, processes: Mapping[Contender, worker.Process], bfloat16: bool, rounds: int) -> Results:
    results = {each: Result(process(_start, name, each, bfloat16)) for each, process in processes.items()}
    take_turns(processes, results, rounds)
    return results


def peak_bytes(name: str, contender: Contender) -> int:
    """The peak of resident memory over the first steps, export included, above the weights and AdamW's state."""
    with tempfile.TemporaryDirectory() as caches, worker.fresh_process(Path(caches)) as process:
        peak: int = process(_peak_bytes, name, contender)
    return peak


def _peak_bytes(name: str, contender: Contender) -> int:
    _start(name, contender, False)
    _steps.run(passes=1)
    return worker.added_bytes() - 2 * sum(weight.nbytes for weight in _steps.parameters if weight.requires_grad)


def best_rate(bfloat16: bool) -> float:
    """Operations a second in one large product, by torch or on ORT, whichever is quicker."""
    size, dtype = 1536, torch.bfloat16 if bfloat16 else torch.float32
    layer, x = nn.Linear(size, size, bias=False, dtype=dtype).requires_grad_(False), torch.randn(size, size).to(dtype)

    def seconds(module: nn.Module) -> float:
        start = time.perf_counter()
        module(x)
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds(module) for module in (layer, ort_strategy.ORTModule(layer)) for _ in range(30))


class _Steps(worker.Training):
    def __init__(self, name: str, contender: Contender, bfloat16: bool) -> None:
        self.case, self.bfloat16, self.update_seconds = Case(name), bfloat16, list[float]()
        self.lightning = importlib.import_module("lightning")  # A script imports it whatever its strategy.
        super().__init__(self.case, contender)

    def set_up(self, model: nn.Module, contender: Contender) -> None:
        self.plain, trained = model, [weight for weight in self.parameters if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, fused=True if contender == EAGER_FUSED else None)
        if contender == ORT_ALONE:
            torch.set_num_threads(1)
        if contender == ORT_UNSHARED:
            mock.patch("ort_strategy.compiler.pipeline.sections_of", return_value=[]).start()
        if contender in (ORT, ORT_ALONE, ORT_UNSHARED):
            fabric = self.lightning.Fabric(accelerator="cpu", strategy="ort")
            self.model, self.optimizer = fabric.setup(model, self.optimizer)
        else:
            self.model = (INDUCTOR if contender == INDUCTOR else EAGER).wrap(model)

    def run(self, passes: int) -> None:
        for batch in self.batches * passes:
            self.optimizer.zero_grad()
            _loss(self.model, batch, self.bfloat16).backward()
            start = time.perf_counter()
            self.optimizer.step()
            self.update_seconds.append(time.perf_counter() - start)


def _loss(model: Any, batch: Sequence[torch.Tensor], bfloat16: bool) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        return model(*batch)[0]


_steps: _Steps


def _start(name: str, contender: Contender, bfloat16: bool) -> float:
    global _steps
    _steps = _Steps(name, contender, bfloat16)
    return worker.settle(_steps)


def _first_update_seconds() -> float:
    """How much longer it took than the next."""
    return _steps.update_seconds[0] - _steps.update_seconds[1]


class _Count(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        shapes = [getattr(x, "shape", ()) for x in (*args, result)]
        self.total += operations(op.overloadpacket.__name__, shapes[:-1], shapes[-1])
        return result


def _check() -> Check:
    """With the weights that training started from."""
    eager, batches = _steps.case.build()
    _steps.plain.load_state_dict(eager.state_dict())
    for model in (eager, _steps.plain):
        switch_dropout_off(model)

    def gradients(model: Any, bfloat16: bool) -> torch.Tensor:
        model.zero_grad()
        for batch in batches:
            _loss(model, batch, bfloat16).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]).double()

    with _Count() as count:
        exact = gradients(eager, False)
    calls = ort_strategy.report(_steps.plain).ort_calls
    ours, eagers = gradients(_steps.model, _steps.bfloat16), gradients(eager, True) if _steps.bfloat16 else exact
    if ort_strategy.report(_steps.plain).ort_calls == calls:
        raise RuntimeError(f"{_steps.case} did not run on ONNX Runtime")
    return Check(*(float((each - exact).norm() / exact.norm()) for each in (ours, eagers)), count.total / len(batches))
