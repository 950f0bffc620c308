"""Time an unchanged training script with and without ONNX Runtime."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ort_strategy.cli.measurement import Measurement

WARM_UP_STEPS = 2
"""These allocate the optimizer's state and the memory that later steps reuse."""


class BenchError(Exception):
    """The script gave nothing to compare."""


@dataclass(frozen=True)
class Comparison:
    """Times are in seconds."""

    eager_step: float
    ort_step: float
    start_up: float
    steady_steps: int

    @classmethod
    def of(cls, eager: Measurement, ort: Measurement) -> "Comparison":
        """Batches may differ in size, so both sides are averaged over the same steps."""
        count = min(len(eager.steps), len(ort.steps))
        steady = [step for step in range(WARM_UP_STEPS, count) if step not in ort.exporting_steps]
        if not steady:
            raise BenchError(
                f"none of the {count} training steps was steady: each was a warm-up step or exported a graph. "
                "Let the script train for longer, or raise --steps."
            )
        eager_step, ort_step = (fmean(side.steps[step] for step in steady) for side in (eager, ort))
        eager_excess = sum(eager.steps[:count]) + eager.other_seconds - count * eager_step
        ort_excess = sum(ort.steps[:count]) + ort.other_seconds - count * ort_step
        return cls(eager_step, ort_step, max(0.0, ort_excess - eager_excess), len(steady))

    @property
    def pays_off_at(self) -> int | None:
        saving = self.eager_step - self.ort_step
        return max(1, math.ceil(self.start_up / saving)) if saving > 0 else None

    def __str__(self) -> str:
        pays_off = f"at step {self.pays_off_at:,}" if self.pays_off_at else "never: ORT is not faster here"
        rows = {
            "Step time without ORT": f"{self.eager_step * 1e3:,.2f} ms",
            "Step time with ORT": f"{self.ort_step * 1e3:,.2f} ms",
            "Speed-up": f"{self.eager_step / self.ort_step:.2f}x (mean of {self.steady_steps} steps, on one device)",
            "Start-up cost": f"{self.start_up:.1f} s",
            "Pays off": pays_off,
        }
        return "\n".join(f"{label:<23}{value}" for label, value in rows.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=_step_count, default=25, help="training steps on each side (default: 25)")
    parser.add_argument(
        "script", type=_existing_file, help="a script that trains with Lightning, Fabric, Accelerate or transformers"
    )
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(args: argparse.Namespace) -> int:
    try:
        eager, ort = _measure(args, "eager"), _measure(args, "ort")
        print(ort.report, end="\n\n")
        if eager.ort_calls:
            raise BenchError("the script uses ONNX Runtime in both runs. Remove the `exclude` that it passes itself.")
        if not ort.ort_calls:
            raise BenchError("no part of the model ran on ONNX Runtime; the report above says why.")
        print(Comparison.of(eager, ort))
    except BenchError as error:
        print(f"ort-strategy bench: {error}", file=sys.stderr)
        return 1
    return 0


def _measure(args: argparse.Namespace, side: str) -> Measurement:
    """Each side has its own process, so that neither warms the other up."""
    label = "with ORT" if side == "ort" else "without ORT"
    print(f"Timing {args.script} {label}...", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="ort-strategy-bench-") as folder:
        result = Path(folder, "measurement.json")
        probe = ["-m", "ort_strategy.cli.probe", side, str(args.steps), str(result)]
        command = [sys.executable, "-B", "-P", *probe, str(args.script), *args.args]
        process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        if result.exists():
            return Measurement(**json.loads(result.read_text()))
    print(process.stdout, end="", file=sys.stderr)
    if process.returncode:
        raise BenchError(f"{args.script} failed {label}, with exit status {process.returncode}; its output is above.")
    raise BenchError(
        f"{args.script} ended without calling Lightning's Trainer.fit, or an optimizer under Fabric or Accelerate."
    )


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) <= WARM_UP_STEPS:
        raise argparse.ArgumentTypeError(f"needs a whole number above {WARM_UP_STEPS}, not {text!r}")
    return int(text)


def _existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text)
