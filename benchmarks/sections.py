"""The measured parts of docs/performance.md. Each function runs its measurements and gives Markdown by part."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple

import torch

from benchmarks import cells, graph_sizes, jobs, operators, page, stack_race, stacks, whole_steps
from benchmarks.cases import Case
from benchmarks.contenders import EAGER, INDUCTOR, ORT, REGIONAL_INDUCTOR, Contender
from benchmarks.full_size import FULL_SIZE
from benchmarks.others import OTHERS
from benchmarks.page import table
from benchmarks.race import Results, checked_gradient_error, race
from benchmarks.whole_steps import EAGER_FUSED, ORT_ALONE, ORT_UNSHARED, Check
from benchmarks.workloads import WORKLOADS
from ort_strategy.runtime.native import kernel_library

Parts = dict[str, str]
_START_UP_ROUNDS = 5  # One start can be off by seconds.


def float32_steps(names: Iterable[str] = FULL_SIZE) -> Parts:
    rate, rivals = whole_steps.best_rate(bfloat16=False), [EAGER_FUSED, ORT]
    races = {name: whole_steps.race(name, [EAGER, *rivals, ORT_ALONE]) for name in names}
    errors = [f"{check.error:.0e}" for _, check in races.values()]
    scaling = [f"{statistics.median(r[ORT].speed_ratios(r[ORT_ALONE])):.2f}" for r, _ in races.values()]
    rows = [["ORT, all threads ÷ one", *scaling, ""], ["ORT's gradient error", *errors, ""]]
    return {"float32 steps": _steps_table(races, rivals, rate, rows)}


def bfloat16_steps(names: Iterable[str] = FULL_SIZE) -> Parts:
    rate, rivals = whole_steps.best_rate(bfloat16=True), [EAGER_FUSED, ORT]
    races = {name: whole_steps.race(name, [EAGER, *rivals], bfloat16=True) for name in names}
    errors = [f"{check.error / check.eagers_error:.2f}" for _, check in races.values()]
    return {"bfloat16 steps": _steps_table(races, rivals, rate, [["ORT's gradient error ÷ eager's", *errors, ""]])}


def avx2_steps(names: Iterable[str] = FULL_SIZE) -> Parts:
    """On a CPU with AVX-512, both sides are held to AVX2 by the variables that docs/performance.md gives."""
    if (getattr(kernel_library(), "isa", None), torch.backends.cpu.get_cpu_capability()) != ("avx2", "AVX2"):
        print("avx2_steps is left out: the two sides are not held to AVX2.")
        return {}
    races = {name: whole_steps.race(name, [EAGER, ORT]) for name in names}
    errors = [["ORT's gradient error", *(f"{check.error:.0e}" for _, check in races.values()), ""]]
    return {"avx2 steps": _steps_table(races, [ORT], whole_steps.best_rate(bfloat16=False), errors)}


def inductor_steps(names: Iterable[str] = FULL_SIZE) -> Parts:
    """Apart from the others, since its compilation takes longer than all of their rounds."""
    columns = {name: _inductor_column(name) for name in names}
    rows = [[label, *(column[label] for column in columns.values())] for label in next(iter(columns.values()))]
    return {"inductor steps": table(["", *(f"`{name}`" for name in columns)], rows)}


def _inductor_column(name: str) -> dict[str, str]:
    results = whole_steps.race_unchecked(name, [EAGER, INDUCTOR, ORT])
    rounds = [astuple(whole_steps.start_ups(name)) for _ in range(_START_UP_ROUNDS)]
    eager, cold, warm, update = zip(*rounds, strict=True)
    return {
        "Inductor's speed ÷ eager": cells.speed(results, INDUCTOR),
        "ORT's speed ÷ Inductor's": cells.speed(results, ORT, INDUCTOR),
        "eager's start-up": cells.median_seconds(eager),
        "Inductor's start-up, cold": cells.seconds(results[INDUCTOR].cold_seconds),
        "ORT's start-up, cold": cells.median_seconds(cold),
        "ORT's start-up, warm": cells.median_seconds(warm),
        "cold, ORT ÷ Inductor": f"{statistics.median(cold) / results[INDUCTOR].cold_seconds:.3f}",
        "AdamW's part of ORT's warm start-up": cells.seconds(statistics.median(update)),
    }


def _steps_table(
    races: Mapping[str, tuple[Results, Check]], rivals: Sequence[Contender], rate: float, more: Iterable[Sequence[str]]
) -> str:
    speeds = {c.name: [statistics.median(r[c].speed_ratios(r[EAGER])) for r, _ in races.values()] for c in rivals}
    limits = [r[EAGER].step_seconds * rate / check.operations for r, check in races.values()]
    speeds[f"the limit, at {rate / 1e9:.0f} GFLOP/s"] = limits
    rows = [[name, *(f"{x:.2f}" for x in [*each, statistics.geometric_mean(each)])] for name, each in speeds.items()]
    header = ["speed ÷ eager", *(f"`{name}`" for name in races), "geometric mean"]
    times = ["eager's step", *(cells.step_time(r[EAGER]) for r, _ in races.values()), ""]
    return table(header, [*rows, times, *more])


def workloads(names: Iterable[str] = WORKLOADS) -> Parts:
    errors = {case: checked_gradient_error(case) for case in map(Case, names)}
    races = {case: race(case, [EAGER, INDUCTOR, ORT], warm=True) for case in errors}
    if len(races) == len(WORKLOADS):
        sides = (INDUCTOR, ORT)
        page.plot({case.workload: {c.name: r[c].speed_ratios(r[EAGER]) for c in sides} for case, r in races.items()})
    speed = table(
        ["workload", "eager step", "Inductor", "ORT", "ORT's rounds", "gradient error"],
        [
            [
                case,
                cells.step_time(r[EAGER]),
                cells.speed(r, INDUCTOR),
                f"**{cells.speed(r, ORT)}**",
                cells.spread(r),
                f"{errors[case]:.0e}",
            ]
            for case, r in races.items()
        ],
    )
    startup = table(
        ["workload", "Inductor cold", "warm", "ORT cold", "warm", "cold, ORT ÷ Inductor", "pays off at step", "warm"],
        [[case, *cells.startups(r), *cells.pay_offs(r)] for case, r in races.items()],
    )
    memory = table(
        ["workload", "eager", "Inductor", "ORT", "ORT ÷ eager"],
        [[case, *map(cells.megabytes, r.values()), cells.memory_ratio(r)] for case, r in races.items()],
    )
    return {"speed": f"{speed}\n\n{cells.losses(races)}", "startup": startup, "memory": memory}


def others() -> Parts:
    errors = {case: checked_gradient_error(case) for case in map(Case, OTHERS)}
    races = {case: race(case, [EAGER, ORT]) for case in errors}
    rows = [
        [case, cells.step_time(r[EAGER]), cells.speed(r, ORT), cells.spread(r), f"{errors[case]:.0e}"]
        for case, r in races.items()
    ]
    return {"others": table(["model", "eager step", "ORT", "ORT's rounds", "gradient error"], rows)}


def sizes() -> Parts:
    cases = [
        *(Case(name, batch_factor=10) for name in ("bert", "gpt2")),
        *(Case(name, length=1024) for name in ("gpt2", "llama")),
        *(Case(name, vocabulary=50_000) for name in ("gpt2", "llama_sft_padded")),
    ]
    races = {case: race(case, [EAGER, ORT], rounds=3) for case in cases}
    rows = [
        [case, cells.step_time(r[EAGER]), cells.speed(r, ORT), *map(cells.megabytes, r.values()), cells.memory_ratio(r)]
        for case, r in races.items()
    ]
    return {"sizes": table(["case", "eager step", "ORT speed", "eager memory", "ORT memory", "ORT ÷ eager"], rows)}


def depth() -> Parts:
    compilers = [ORT, INDUCTOR, REGIONAL_INDUCTOR]
    races = {n: race(Case("bert", layers=n), [EAGER, *compilers], rounds=0, warm=True) for n in (3, 12, 30)}
    times = [
        [layers, *(cells.seconds(x) for each in compilers for x in (r[each].cold_seconds, r[each].warm_seconds))]
        for layers, r in races.items()
    ]
    peaks = [[layers, *map(cells.megabytes, r.values()), cells.memory_ratio(r)] for layers, r in races.items()]
    return {
        "depth": table(["layers of `bert`", *(x for each in compilers for x in (f"{each.name}, cold", "warm"))], times),
        "depth memory": table(["layers of `bert`", *(each.name for each in (EAGER, *compilers)), "ORT ÷ eager"], peaks),
    }


def depth_ratios() -> Parts:
    """Medians over rounds in which the two depths take turns."""
    cases = [Case("bert", layers=n) for n in (3, 30)]
    rounds = [[race(case, [ORT], rounds=0, warm=True)[ORT] for case in cases] for _ in range(_START_UP_ROUNDS)]
    ratios = {
        "cold, 30 layers ÷ 3": [deep.cold_seconds / shallow.cold_seconds for shallow, deep in rounds],
        "warm ÷ cold, 3 layers": [(x.warm_seconds or 0) / x.cold_seconds for x, _ in rounds],
        "warm ÷ cold, 30 layers": [(x.warm_seconds or 0) / x.cold_seconds for _, x in rounds],
    }
    rows = [[name, f"{statistics.median(x):.2f}", f"{min(x):.2f} to {max(x):.2f}"] for name, x in ratios.items()]
    return {"depth ratios": table(["ORT's start-up", "median", "rounds"], rows)}


def shared_blocks(names: Iterable[str] = ("bert_base", "gpt2_small", "smollm_lora", "resnet50", "vit_small")) -> Parts:
    races = {name: whole_steps.race_unchecked(name, [ORT, ORT_UNSHARED], rounds=9) for name in names}
    rows = [
        [f"`{name}`", cells.speed(r, ORT, ORT_UNSHARED), cells.spread(r, ORT_UNSHARED)]
        + [cells.seconds(each.cold_seconds) for each in r.values()]
        for name, r in races.items()
    ]
    header = ["model", "speed, shared ÷ not", "rounds", "cold start-up, shared", "not shared"]
    return {"shared blocks": table(header, rows)}


def graph_size() -> Parts:
    times = {name: graph_sizes.export_seconds(name) for name in graph_sizes.GRAPHS}
    rows = [[name, cells.seconds(few), cells.seconds(many), f"{many / few:.1f}"] for name, (few, many) in times.items()]
    header = ["graph", graph_sizes.USUAL, graph_sizes.TENFOLD, "ratio"]
    return {"graph size": table(list(map(str, header)), rows)}


def step_memory(names: Iterable[str] = FULL_SIZE) -> Parts:
    peaks = {name: [whole_steps.peak_bytes(name, each) for each in (EAGER, ORT)] for name in names}
    ratios = {name: ours / eagers for name, (eagers, ours) in peaks.items()}
    rows = [[each.name, *(f"{x[i] / 1e6:,.0f} MB" for x in peaks.values()), ""] for i, each in enumerate((EAGER, ORT))]
    mean = statistics.geometric_mean(ratio for name, ratio in ratios.items() if name != "recurrent")
    rows.append(["ORT ÷ eager", *(f"{ratio:.2f}" for ratio in ratios.values()), f"{mean:.2f}"])
    header = ["", *(f"`{name}`" for name in peaks), "geometric mean, without `recurrent`"]
    return {"step memory": table(header, rows)}


def budget() -> Parts:
    budgets = [Contender(f"`memory_budget={share}`", {"memory_budget": share}) for share in (1, 0.5, 0)]
    results = race(Case("bert", layers=12, batch_factor=4), [EAGER, *budgets], rounds=3)
    rows = [[each.name, cells.speed(results, each), cells.megabytes(result)] for each, result in results.items()]
    return {"budget": table(["", "speed", "memory"], rows)}


def whole_jobs() -> Parts:
    rows = [[name, *map(cells.seconds, jobs.fit_seconds(job))] for name, job in jobs.JOBS.items()]
    return {"jobs": table([f"{jobs.STEPS} steps of", "eager", "ORT cold", "ORT warm"], rows)}


def single_operators() -> Parts:
    speeds = {each: operators.speed(each) for each in operators.expressions()}
    slow = [
        [f"`{each}`", f"{speed:.2f}", f"{1e3 * seconds:.2f} ms", "yes" * in_torch]
        for each, (speed, seconds, in_torch) in speeds.items()
        if speed < 0.5
    ]
    median = statistics.median(speed for speed, *_ in speeds.values())
    summary = f"The median of {len(speeds)} is {median:.2f}, and {len(slow)} are at less than half of torch's speed."
    listing = [table(["expression", "speed", "torch's time", "has a kernel of torch's"], slow)] * bool(slow)
    return {"operators": "\n\n".join([summary, *listing])}


def libraries() -> Parts:
    rows = []
    for name in stacks.STACKS:
        outcome = stack_race.race(name)
        work, speeds = outcome.report.arithmetic, outcome.speeds
        shares = [f"{100 * count // work.total}%" for count in (work.on_ort, work.in_torch_kernels)]
        speed = f"{statistics.median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f})"
        rows.append([name, *shares, outcome.report.exports, speed, f"{outcome.error:.0e}"])
    header = ["library", "on ORT", "torch's kernels in graphs", "exports", "speed", "error of the weights' change"]
    return {"libraries": table(header, rows)}


SECTIONS = {
    section.__name__: section
    for section in (
        float32_steps,
        bfloat16_steps,
        avx2_steps,
        inductor_steps,
        workloads,
        others,
        sizes,
        depth,
        depth_ratios,
        shared_blocks,
        graph_size,
        step_memory,
        budget,
        whole_jobs,
        single_operators,
        libraries,
    )
}
