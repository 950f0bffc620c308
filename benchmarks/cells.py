"""How the results of a race are written in a table."""

import math
import statistics
from collections.abc import Mapping, Sequence

from benchmarks.cases import Case
from benchmarks.contenders import EAGER, INDUCTOR, ORT, Contender
from benchmarks.race import Result, Results


def losses(races: Mapping[Case, Results]) -> str:
    def behind(rival: Contender) -> str:
        cases = [str(case) for case, r in races.items() if statistics.median(r[ORT].speed_ratios(r[rival])) < 1]
        return ", ".join(cases) or "none"

    return f"Workloads where ORT is slower than eager: {behind(EAGER)}. Slower than Inductor: {behind(INDUCTOR)}."


def speed(results: Results, contender: Contender, rival: Contender = EAGER) -> str:
    return f"{statistics.median(results[contender].speed_ratios(results[rival])):.2f}"


def spread(results: Results, rival: Contender = EAGER) -> str:
    ratios = results[ORT].speed_ratios(results[rival])
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def startups(results: Results) -> list[str]:
    inductor, ort = results[INDUCTOR], results[ORT]
    times = inductor.cold_seconds, inductor.warm_seconds, ort.cold_seconds, ort.warm_seconds
    return [*map(seconds, times), f"{ort.cold_seconds / inductor.cold_seconds:.2f}"]


def pay_offs(results: Results) -> list[str]:
    ort = results[ORT]
    saved = results[EAGER].step_seconds - ort.step_seconds
    return [
        f"{max(1, math.ceil(cost / saved)):,}" if saved > 0 else "never"
        for cost in (ort.cold_seconds, ort.warm_seconds or 0)
    ]


def memory_ratio(results: Results) -> str:
    return f"{results[ORT].added_bytes / results[EAGER].added_bytes:.2f}"


def megabytes(result: Result) -> str:
    return f"{result.added_bytes / 1e6:,.0f} MB"


def step_time(result: Result) -> str:
    milliseconds = 1e3 * result.step_seconds
    return f"{milliseconds:,.{2 if milliseconds < 10 else 0}f} ms"


def seconds(time: float | None) -> str:
    return f"{time:.1f} s"


def median_seconds(times: Sequence[float]) -> str:
    return f"{seconds(statistics.median(times))} ({min(times):.1f} to {max(times):.1f})"
