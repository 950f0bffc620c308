"""Measure ONNX Runtime against eager PyTorch and Inductor on a GPU, and print the figures as Markdown."""

import argparse
import statistics
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.contenders import EAGER, INDUCTOR, ORT, Contender
from benchmarks.gpu import worker
from benchmarks.gpu.worker import Measurement
from benchmarks.gpu.workloads import SMALL, WORKLOADS
from benchmarks.page import table_row
from benchmarks.worker import Process, fresh_process

ROUNDS = 7
GRADIENT_TOLERANCE = 1.5
"""ORT's gradients may lie this many times as far from those of float32 as eager's do."""

REPLAYING = [
    Contender("Inductor, CUDA graphs", {"mode": "reduce-overhead"}),
    Contender("ORT, CUDA graphs", {"cuda_graphs": True}),
]
HEADINGS = [
    *("workload", "eager, ms", "ORT ÷ eager", "Inductor ÷ eager", "ORT ÷ Inductor"),
    *("peak GiB: eager, ORT, Inductor", "gradient error: eager, ORT"),
]

Results = Mapping[Contender, Measurement]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile at once, if they all fit")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ONNX Runtime {version('onnxruntime')}\n")
    print(table_row(HEADINGS), table_row(["---"] * len(HEADINGS)), sep="\n", flush=True)
    results: dict[str, Results] = {}
    with ExitStack() as stack, ThreadPoolExecutor(args.jobs) as pool:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {name: stack.enter_context(fresh_process(caches / name)) for name in args.workloads}
        prepared = {name: pool.submit(_prepare, process, name) for name, process in processes.items()}
        pool.shutdown()  # Nothing is timed while anything compiles.
        for name, process in processes.items():
            try:
                errors = prepared[name].result()
                results[name] = process(worker.measure, ROUNDS)
            except Exception:
                traceback.print_exc()
                print(table_row([f"`{name}`", "failed"]), flush=True)
            else:
                print(_row(name, results[name], errors), flush=True)
    _summarise(results)
    if len(results) < len(args.workloads):
        raise SystemExit(1)


def _prepare(process: Process, name: str) -> tuple[float, float]:
    process(worker.start, name, [EAGER, INDUCTOR, ORT, *(REPLAYING if WORKLOADS[name] in SMALL else [])])
    eager, ours = process(worker.gradient_errors)
    if not ours <= GRADIENT_TOLERANCE * eager:
        raise RuntimeError(f"{name}: the gradients differ from float32's by {ours:.1e}, and eager's by {eager:.1e}")
    return eager, ours


def _ratios(results: Results, ours: Contender, theirs: Contender) -> list[float]:
    return [b / a for a, b in zip(results[ours].rounds, results[theirs].rounds, strict=True)]


def _speed(results: Results, ours: Contender, theirs: Contender = EAGER) -> str:
    ratios = _ratios(results, ours, theirs)
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _row(name: str, results: Results, errors: Sequence[float]) -> str:
    speeds = _speed(results, ORT), _speed(results, INDUCTOR), _speed(results, ORT, INDUCTOR)
    peaks = ", ".join(f"{results[each].peak_bytes / 2**30:.2f}" for each in (EAGER, ORT, INDUCTOR))
    milliseconds = f"{1e3 * statistics.median(results[EAGER].rounds):.1f}"
    return table_row([f"`{name}`", milliseconds, *speeds, peaks, ", ".join(f"{error:.1e}" for error in errors)])


def _summarise(results: Mapping[str, Results]) -> None:
    if large := [each for name, each in results.items() if WORKLOADS[name] not in SMALL]:
        means = [
            statistics.geometric_mean(statistics.median(_ratios(each, contender, EAGER)) for each in large)
            for contender in (ORT, INDUCTOR)
        ]
        print(f"\nGeometric mean of the {len(large)} at real size: ORT {means[0]:.2f}, Inductor {means[1]:.2f}.")
    for name, each in results.items():
        if WORKLOADS[name] in SMALL:
            inductor, ours = (_speed(each, contender) for contender in REPLAYING)
            print(f"With CUDA graphs, `{name}` runs at {ours} on ORT, and at {inductor} on Inductor.")


if __name__ == "__main__":
    main()
