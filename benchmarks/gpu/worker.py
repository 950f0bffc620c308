"""One workload in a process of its own. The contenders share its model and optimizer, or the largest would not fit."""

import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import ort_strategy
from benchmarks.contenders import ORT, Contender, turns
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.workloads import Batch

_CHECKED_ROWS = 4
_WARM_UP_PASSES = 3
_ROUND_SECONDS = 0.15


@dataclass(frozen=True)
class Measurement:
    rounds: list[float]
    """The step time in each."""
    peak_bytes: int


class _Training:
    def __init__(self, workload: str, contenders: Sequence[Contender]) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model, self.batches = WORKLOADS[workload]()
        self.wrapped = {each: each.wrap(self.model.train()) for each in contenders}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def backward(self, model: Any, batch: Batch, *, autocast: bool = True) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(*batch)[0]
        loss.backward()

    def step_seconds(self, contender: Contender, passes: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for batch in self.batches * passes:
            self.backward(self.wrapped[contender], batch)
            self.optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / (passes * len(self.batches))

    def release_memory(self) -> None:
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        gc.collect()
        torch.cuda.empty_cache()


_training: _Training


def start(workload: str, contenders: Sequence[Contender]) -> None:
    """Have each contender compile."""
    global _training
    _training = _Training(workload, contenders)
    for model in _training.wrapped.values():
        for batch in _training.batches:
            _training.backward(model, batch)
        _training.release_memory()
    if unwanted := [each for each in ort_strategy.report().fallbacks if not each.deliberate]:
        raise RuntimeError(f"part of {workload} fell back to torch: {unwanted[0]}")


def gradient_errors() -> tuple[float, float]:
    """How far the gradients of eager and of ORT lie from those of float32, relative to their size."""
    model, wrapped = _training.model, _training.wrapped[ORT]
    batch = tuple(x[:_CHECKED_ROWS] for x in _training.batches[0])
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm2d)  # Each side would draw other dropout masks.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _training.backward(model, batch, autocast=False)
    exact = {p: p.grad for p in model.parameters() if p.grad is not None}

    def error_of(contender: Any) -> float:
        _training.backward(contender, batch)
        squares = sum(torch.stack([(p.grad - x).norm(), x.norm()]).square() for p, x in exact.items())
        return float((squares[0] / squares[1]).sqrt())

    calls = ort_strategy.report(wrapped).ort_calls
    errors = error_of(model), error_of(wrapped)
    if ort_strategy.report(wrapped).ort_calls < calls + 2:
        raise RuntimeError("it did not run on ONNX Runtime")
    exact.clear()
    model.train()
    _training.release_memory()
    return errors


def measure(rounds: int) -> dict[Contender, Measurement]:
    """The contenders take turns in each round, and a different one goes first."""
    contenders, passes, results = list(_training.wrapped), {}, {}
    for each in contenders:
        _training.step_seconds(each, _WARM_UP_PASSES)
        torch.cuda.reset_peak_memory_stats()
        seconds = _training.step_seconds(each, 1) * len(_training.batches)
        passes[each] = max(2, round(_ROUND_SECONDS / seconds))
        results[each] = Measurement([], torch.cuda.max_memory_allocated())
    for each in turns(contenders, rounds):
        results[each].rounds.append(_training.step_seconds(each, passes[each]))
    _training.release_memory()
    return results
