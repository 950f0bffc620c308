"""Trains one of the stacks in eager and on ONNX Runtime, in turns."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import ort_strategy
from benchmarks import worker
from benchmarks.stacks import STACKS, STEPS

_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Outcome:
    speeds: list[float]
    """Eager's time over ORT's, for each step after the first few."""
    error: float
    """How far the change of the weights lies from eager's, relative to its size."""
    report: Any


def race(name: str) -> Outcome:
    """The two sides take turns, a step at a time. A third run draws eager's dropout masks, and is compared with it."""
    with (
        tempfile.TemporaryDirectory() as caches,
        worker.fresh_process(Path(caches)) as eager,
        worker.fresh_process(Path(caches)) as ort,
        worker.fresh_process(Path(caches)) as compared,
    ):
        eager(_start, name, False)
        ort(_start, name, True)
        speeds = [eager(_step) / ort(_step) for _ in range(STEPS)][_WARM_UP_STEPS:]
        (expected, _), (_, report) = eager(_finish), ort(_finish)
        actual = compared(_change_with_eagers_masks, name)
    return Outcome(speeds, float((actual - expected).norm() / expected.norm()), report)


class _Training:
    """Runs a library's own loop in a thread, which waits for its turn after each step of the optimizer."""

    def __init__(self, name: str, on_ort: bool) -> None:
        lightning.seed_everything(0, verbose=False)
        self.model, self._train = STACKS[name](on_ort)
        self.before = _trained_weights(self.model)
        self._turns, self._steps = threading.Semaphore(0), threading.Semaphore(0)
        self._ended = ThreadPoolExecutor(1).submit(self._run)
        self._ended.add_done_callback(lambda _: self._steps.release())

    def step(self) -> float:
        start = time.perf_counter()
        self._turns.release()
        self._steps.acquire()
        if self._ended.done():
            self._ended.result()
        return time.perf_counter() - start

    def _run(self) -> None:
        register_optimizer_step_post_hook(self._give_way)
        self._turns.acquire()
        self._train()

    def _give_way(self, *_: Any) -> None:
        self._steps.release()
        self._turns.acquire()


_training: _Training


def _start(name: str, on_ort: bool) -> None:
    global _training
    _training = _Training(name, on_ort)


def _step() -> float:
    return _training.step()


def _finish() -> tuple[torch.Tensor, Any]:
    _training.step()  # What the library does after its last step.
    return _trained_weights(_training.model) - _training.before, ort_strategy.report()


def _change_with_eagers_masks(name: str) -> torch.Tensor:
    os.environ["ORT_STRATEGY_TORCH_RNG"] = "1"
    _start(name, True)
    for _ in range(STEPS):
        _step()
    change, report = _finish()
    if not report.ort_calls:
        raise RuntimeError(f"{name} did not run on ONNX Runtime")
    return change


def _trained_weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])
