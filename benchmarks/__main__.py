"""Measure ONNX Runtime against eager PyTorch and Inductor, and write the figures into docs/performance.md."""

import argparse
import compileall
from pathlib import Path

import ort_strategy
from benchmarks import page, sections
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--sections", nargs="+", choices=sections.SECTIONS, help="measure and write only these")
    choice.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="measure only these, and write nothing")
    args = parser.parse_args()
    # pip does this for torch, and for any install but an editable one.
    compileall.compile_dir(Path(ort_strategy.__file__).parent, quiet=1)
    if args.workloads:
        print(*sections.workloads(args.workloads).values(), sep="\n\n")
        return
    for name in args.sections or sections.SECTIONS:
        parts = sections.SECTIONS[name]()
        print(*parts.values(), sep="\n\n", end="\n\n", flush=True)
        page.write(parts, page.machine())


if __name__ == "__main__":
    main()
