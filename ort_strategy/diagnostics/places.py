"""Ranks the places whose arithmetic runs outside graphs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ort_strategy.diagnostics import cures
from ort_strategy.diagnostics.arithmetic import REPLAY, STEP, Arithmetic, Sample
from ort_strategy.diagnostics.statistics import Remark, Statistics

_UNKNOWN = Remark("No graph break was recorded", "", "Look among the report's fallbacks for the whole graph.")
_WITHOUT_A_BREAK = {
    STEP: Remark(
        "Only the calls of a model that was wrapped or prepared are captured",
        "",
        "Move that code into a module's forward, and wrap any other model, such as a teacher, in an ORTModule.",
    ),
    REPLAY: Remark(
        "ONNX Runtime cannot give those, so torch runs the graph again",
        "",
        "Leave the module that is differentiated twice in torch, with Options(exclude=...) or ORT_STRATEGY_EXCLUDE.",
    ),
}


@dataclass(frozen=True)
class Place:
    """A module's class or a function, with the share of a step's arithmetic that its own code leaves to torch."""

    name: str
    share: float
    reason: str
    source: str
    cure: str


def costly_places(samples: Sequence[Sample], all_statistics: Iterable[Statistics]) -> list[Place]:
    """The costliest comes first. What the user left in torch on purpose is not among them."""
    counts = Counter[str]()
    for each, count in (item for sample in samples for item in sample.outside.items()):
        counts[each.call] += count * (not each.on_purpose)
    total = Arithmetic.of(samples).total if counts.total() else 0
    tables = [statistics.interruptions for statistics in all_statistics]

    def place(name: str, count: int) -> Place:
        remarks = [remark for table in tables for remark in table.get(name, ())]
        otherwise = _WITHOUT_A_BREAK.get(name, _UNKNOWN)
        remark = max(remarks, key=lambda each: each.cure in cures.KEEPS_CODE_OUT, default=otherwise)
        return Place(name, count / total, remark.reason, remark.source, cures.at(remark.source, remark.cure))

    return [place(name, count) for name, count in counts.most_common() if count]
