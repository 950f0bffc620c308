"""One contender on one case, in a process of its own, so that start-up and memory are its alone."""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.contenders import Contender, use_caches_in

Process = Callable[..., Any]
"""Calls a function in another process, and gives its result."""

# Every process starts with what any training script has imported, and with neither compiler.
if sys.platform == "win32":
    _CONTEXT = multiprocessing.get_context("spawn")
else:
    _CONTEXT = multiprocessing.get_context("forkserver")
    _CONTEXT.set_forkserver_preload(["torch", "transformers.modeling_utils"])


@contextmanager
def fresh_process(caches: Path) -> Iterator[Process]:
    with ProcessPoolExecutor(1, _CONTEXT, initializer=use_caches_in, initargs=(caches,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@contextmanager
def fresh_processes(
    contenders: Iterable[Contender],
) -> Iterator[tuple[dict[Contender, Process], dict[Contender, Path]]]:
    """A cold one for each, and the folder of its caches."""
    with ExitStack() as stack:
        caches = {each: Path(stack.enter_context(tempfile.TemporaryDirectory())) for each in contenders}
        yield {each: stack.enter_context(fresh_process(folder)) for each, folder in caches.items()}, caches


class Training:
    """Forward and backward, through the contender's own wrapper."""

    def __init__(self, case: Case, contender: Contender) -> None:
        model, self.batches = case.build()
        self.parameters = list(model.parameters())
        _forget_peak()
        self.bytes_before = _peak_bytes()
        start = time.perf_counter()
        self.set_up(model, contender)
        self.run(passes=1)
        self.first_pass_seconds = time.perf_counter() - start

    def set_up(self, model: Any, contender: Contender) -> None:
        self.model = contender.wrap(model)

    def run(self, passes: int) -> None:
        for batch in self.batches * passes:
            self.model(*batch)[0].backward()
            for parameter in self.parameters:
                parameter.grad = None


_training: Training


def start(case: Case, contender: Contender) -> float:
    return settle(Training(case, contender))


def settle(training: Training) -> float:
    """Train until steady. Gives the start-up: how much longer the first pass over the batches took than the next."""
    global _training
    _training = training
    return _training.first_pass_seconds - step_seconds(0) * len(_training.batches)


def step_seconds(at_least: float) -> float:
    """The mean time of forward and backward, over whole passes that last `at_least` seconds together."""
    start, passes = time.perf_counter(), 0
    while not passes or time.perf_counter() - start < at_least:
        _training.run(passes=1)
        passes += 1
    return (time.perf_counter() - start) / (passes * len(_training.batches))


def added_bytes() -> int:
    """How far the process's peak of resident memory lies above what it had with the model just built."""
    return _peak_bytes() - _training.bytes_before


def _forget_peak() -> None:
    """Building a model can take more than it keeps. Only Linux lets a process start its peak afresh."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
