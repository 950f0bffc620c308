"""The running record of what was exported and what ran, from which reports are made."""

from collections import Counter
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.diagnostics.arithmetic import Sample

CallKey = tuple[int, bool]
"""The `id` of a module or a function, and whether it is called with gradients."""


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in torch."""

    op: str
    reason: str
    source: str
    deliberate: bool = False
    """Whether torch is the right place for it, so that it neither warns nor raises under `strict`."""


@dataclass(frozen=True)
class Remark:
    """Something that happened at a place in the user's code, such as a graph break."""

    reason: str
    source: str
    cure: str = field(default="", compare=False)


@dataclass(eq=False)
class Export:
    """One captured graph. Its counts grow when its backward is compiled."""

    cause: str = "first call"
    seconds: float = 0.0
    cached: bool = False
    ort_nodes: int = 0
    torch_nodes: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)
    region: str = ""
    """The module or function that was captured."""
    name: str = "graph"
    """How the names of its saved files start. No two exports of a process share one."""


@dataclass(eq=False)
class Statistics:
    """The record of one model, or of the whole process."""

    parent: "Statistics | None" = None
    exports: list[Export] = field(default_factory=list)
    ort_calls: int = 0
    graph_breaks: list[Remark] = field(default_factory=list)
    limits_reached: list[Remark] = field(default_factory=list)
    interruptions: dict[str, list[Remark]] = field(default_factory=dict)
    """Those, and failures to trace, by the innermost module or captured function that they happened in."""
    left_in_torch: list[Fallback] = field(default_factory=list)
    """Whole calls that never became a graph."""
    samples: dict[CallKey, Sample] = field(default_factory=dict)
    """The latest for each module or function that is called, with gradients and without."""
    steps: list["Step"] = field(default_factory=list)
    """The latest that was sampled of each model."""
    has_warned_of_share: bool = False

    def count_ort_calls(self, calls: int) -> None:
        statistics: Statistics | None = self
        while statistics is not None:
            statistics.ort_calls += calls
            statistics = statistics.parent

    def add_export(self, export: Export) -> None:
        for statistics in self._lineage():
            _add(statistics.exports, export)

    def add_graph_break(self, remark: Remark, call: str = "") -> None:
        for statistics in self._lineage():
            _add(statistics.graph_breaks, remark)
        self.add_interruption(remark, call)

    def add_limit_reached(self, remark: Remark, call: str = "") -> None:
        for statistics in self._lineage():
            _add(statistics.limits_reached, remark)
        self.add_interruption(remark, call)

    def add_interruption(self, remark: Remark, call: str) -> None:
        for statistics in self._lineage():
            _add(statistics.interruptions.setdefault(call, []), remark)

    def add_left_in_torch(self, fallback: Fallback) -> None:
        for statistics in self._lineage():
            _add(statistics.left_in_torch, fallback)

    def add_sample(self, key: CallKey, sample: Sample) -> None:
        for statistics in self._lineage():
            statistics.samples[key] = sample

    def _lineage(self) -> list["Statistics"]:
        return [self] if self.parent is None else [self, *self.parent._lineage()]


@dataclass(eq=False)
class Step:
    """What a training step did, besides what the samples of its calls show."""

    models: set[Statistics]
    """Those that it called with gradients."""
    calls: Counter[CallKey | None] = field(default_factory=Counter)
    between_calls: Sample = field(default_factory=Sample)
    is_profiled: bool = False
    """Otherwise it lacks all work that has no gradient."""

    def record(self) -> None:
        """In place of the earlier steps of its models."""
        replaced = (model for step in PROCESS.steps if step.models & self.models for model in step.models)
        for statistics in {PROCESS, *self.models, *replaced}:
            others = [step for step in statistics.steps if not step.models & self.models]
            statistics.steps = [*others, self] if statistics is PROCESS or statistics in self.models else others


def steps_of(models: Collection[Statistics]) -> list[Step]:
    """One that calls several models is left out, unless all of them are asked for."""
    steps = dict.fromkeys(step for model in models for step in model.steps)
    return [step for step in steps if PROCESS in models or step.models.issubset(models)]


def samples_of(models: Collection[Statistics], *, in_training: bool) -> list[Sample]:
    """Each as often as a step makes that call."""
    samples = {key: sample for model in models for key, sample in model.samples.items()}
    times = Counter[CallKey | None](key for key in samples if key[1] == in_training)
    steps = steps_of(models) if in_training else []
    for step in steps:
        times |= step.calls
    calls = [sample for key, sample in samples.items() for _ in range(times[key])]
    return calls + [step.between_calls for step in steps if calls or step.between_calls.outside]


def _add(entries: list, entry: object) -> None:
    if entry not in entries:
        entries.append(entry)


PROCESS = Statistics()

active_statistics: ContextVar[Statistics] = ContextVar("active_statistics", default=PROCESS)
"""The statistics charged for a forward that starts now, and later for its backward."""

# Kept beside their owners, not on them, so that pickles and copies of a model carry nothing of ours.
_STATISTICS = WeakIdKeyDictionary()
_ENCLOSING_STATISTICS = WeakIdKeyDictionary()


def statistics_of(owner: object) -> Statistics:
    """The statistics of a module or a parameter, made on first use. `report` finds them from any module above."""
    statistics: Statistics = _STATISTICS.get(owner) or _STATISTICS.setdefault(owner, Statistics(PROCESS))
    return statistics


def find_statistics(owner: object) -> Statistics | None:
    statistics: Statistics | None = _STATISTICS.get(owner)
    return statistics


def note_part_of(module: object, statistics: Statistics) -> None:
    """Note that calls of `module` are charged to the statistics of a larger model."""
    _ENCLOSING_STATISTICS[module] = statistics


def find_enclosing_statistics(module: object) -> Statistics | None:
    statistics: Statistics | None = _ENCLOSING_STATISTICS.get(module)
    return statistics
