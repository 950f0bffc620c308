"""The process that `bench` starts: it runs the user's script with its framework instrumented."""

import json
import os
import runpy
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from ort_strategy.cli.loop_timing import LoopTimer
from ort_strategy.cli.measurement import Measurement
from ort_strategy.cli.trainer_timing import instrument
from ort_strategy.integrations.autoload import FABRIC_PACKAGES, TRAINER_PACKAGES, when_imported
from ort_strategy.options import EVERYTHING


def main() -> None:
    side, steps, result, *sys.argv = sys.argv[1:]

    def finish(measurement: Measurement) -> None:
        Path(result).write_text(json.dumps(asdict(measurement)))
        sys.exit()  # What follows `fit` would test or save a model that has hardly been trained.

    if side == "eager":  # The script may wrap its model itself.
        os.environ["ORT_STRATEGY_EXCLUDE"] = EVERYTHING
    hook = partial(instrument, use_ort=side == "ort", steps=int(steps), scratch=Path(result).parent, finish=finish)
    for package in TRAINER_PACKAGES:
        when_imported(package, hook)
    loop = LoopTimer(use_ort=side == "ort", steps=int(steps), finish=finish)
    for package in FABRIC_PACKAGES:
        when_imported(package, loop.instrument_fabric)
    when_imported("accelerate", loop.instrument_accelerate)
    torch.manual_seed(0)  # Both sides get the same batches, even if the script sets no seed.
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
    loop.end()


if __name__ == "__main__":
    main()
