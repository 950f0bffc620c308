"""Writes measurements into docs/performance.md."""

import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from ort_strategy.runtime.native import kernel_library

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def write(parts: Mapping[str, str], machine: str) -> None:
    """Replace what stands between `<!-- name -->` and the next `<!-- end -->`, and say where it was measured."""
    text = PAGE.read_text(encoding="utf-8")
    for name, markdown in parts.items():
        before, marker, rest = text.partition(f"<!-- {name} -->\n")
        if not marker:
            raise ValueError(f"{PAGE} has no part called {name!r}")
        text = f"{before}{marker}{markdown}\n\n{machine}\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text, encoding="utf-8")


def machine() -> str:
    kernels, cpuinfo = kernel_library(), Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ", ".join(f"{package} {version(package)}" for package in ("torch", "onnxruntime", "transformers"))
    return (
        f"Measured on {torch.get_num_threads()} threads of {name[1] if name else platform.processor()} "
        f"({kernels.isa if kernels else 'no'} kernels), with Python {platform.python_version()}, {packages}."
    )


def plot(ratios: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    """A bar for each workload and contender: the median round, with whiskers to the slowest and the fastest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for offset, contender, colour in zip((-0.2, 0.2), next(iter(ratios.values())), ("darkgray", "C0"), strict=True):
        rounds = [by_contender[contender] for by_contender in ratios.values()]
        medians = [statistics.median(each) for each in rounds]
        whiskers = [[abs(end(each) - mid) for each, mid in zip(rounds, medians, strict=True)] for end in (min, max)]
        axes.barh(
            [row + offset for row in range(len(rounds))], medians, 0.4, xerr=whiskers, color=colour, label=contender
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.set_xlabel("speed ÷ eager, forward and backward")
    axes.legend()
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(table_row, [header, ["---", *["---:"] * (len(header) - 1)], *rows]))


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
