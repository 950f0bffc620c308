"""Snapshots of what ran where, and why."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from ort_strategy.diagnostics.arithmetic import REPLAY, Arithmetic, Sample, Uncaptured
from ort_strategy.diagnostics.places import Place, costly_places
from ort_strategy.diagnostics.statistics import (
    PROCESS,
    Export,
    Fallback,
    Remark,
    Statistics,
    find_enclosing_statistics,
    find_statistics,
    samples_of,
    steps_of,
)
from ort_strategy.torch_compat.modules import named_tree

T = TypeVar("T")

_SCOPE = "Work with no gradient between the model's calls, such as a teacher's, is not counted."


@dataclass(frozen=True)
class Report:
    """What has been exported and run so far. `str()` gives a table.

    Attributes:
        graphs: Each export, with its `region`, `cause`, `seconds` and node counts.
        ort_calls: Session runs.
        fallbacks: What runs in torch, each with `op`, `reason` and `source`.
        graph_breaks: Where Python interrupts a graph, each with `reason` and `source`.
        limits_reached: Code that was exported too often, and now runs in torch when no graph fits.
        arithmetic: Where a step's products, convolutions and attention ran. None until a call has been sampled.
        places: Where arithmetic runs outside graphs, each with `name`, `share`, `reason`, `source` and `cure`.
    """

    graphs: tuple[Export, ...]
    ort_calls: int
    fallbacks: tuple[Fallback, ...]
    graph_breaks: tuple[Remark, ...]
    limits_reached: tuple[Remark, ...]
    arithmetic: Arithmetic | None = None
    places: tuple[Place, ...] = ()
    _has_profiled_steps: bool = field(default=False, repr=False)

    @property
    def exports(self) -> int:
        return len(self.graphs)

    @property
    def export_seconds(self) -> float:
        return sum(graph.seconds for graph in self.graphs)

    @property
    def ort_nodes(self) -> int:
        return sum(graph.ort_nodes for graph in self.graphs)

    @property
    def torch_nodes(self) -> int:
        return sum(graph.torch_nodes for graph in self.graphs)

    def __str__(self) -> str:
        graphs = [
            (
                str(n),
                g.region,
                str(g.ort_nodes),
                str(g.torch_nodes),
                f"{g.seconds:.1f}",
                g.cause + ", cached" * g.cached,
            )
            for n, g in enumerate(self.graphs, 1)
        ]
        sections = [
            "\n".join(filter(None, [self._shares(), self._summary()])),
            "\n".join(map(_describe, self.places)),
            _table(("export", "of", "ORT nodes", "torch nodes", "seconds", "cause"), graphs),
            _fallback_table("fell back to torch", [f for f in self.fallbacks if not f.deliberate]),
            _fallback_table("in torch on purpose", [f for f in self.fallbacks if f.deliberate]),
            _table(("graph break", "source"), [(r.reason, r.source) for r in self.graph_breaks]),
            _table(("export limit reached", "source"), [(r.reason, r.source) for r in self.limits_reached]),
            _SCOPE if self.arithmetic and not self._has_profiled_steps else "",
        ]
        return "\n\n".join(filter(None, sections))

    def _shares(self) -> str:
        if self.arithmetic is None:
            return "Arithmetic: not sampled, so code outside graphs is not counted below"
        work = self.arithmetic
        if not work.total:
            return ""
        # Rounding never favours ONNX Runtime.
        outside, in_torch = (-(-100 * count // work.total) for count in (work.outside, work.in_torch_kernels))
        return (
            f"Arithmetic: {100 * work.on_ort // work.total}% on ONNX Runtime, {in_torch}% in torch's kernels inside "
            f"graphs, {outside}% in torch outside graphs"
        )

    def _summary(self) -> str:
        nodes = self.ort_nodes + self.torch_nodes
        share = f" ({100 * self.ort_nodes // nodes}%)" if nodes else ""
        return (
            f"ONNX Runtime: {self.ort_nodes} of {nodes} nodes{share}, session runs: {self.ort_calls}, "
            f"exports: {self.exports} in {self.export_seconds:.1f} s"
        )


def report(module: nn.Module | None = None) -> Report:
    """What has run on ONNX Runtime for `module` and its submodules, or for the whole process."""
    all_statistics = [PROCESS] if module is None else _all_statistics_under(module)
    graphs = tuple(copy.deepcopy(export) for export in _distinct(statistics.exports for statistics in all_statistics))
    samples = _samples_of_a_step(all_statistics)
    left = [*(statistics.left_in_torch for statistics in all_statistics), _outside_graphs(samples)]
    return Report(
        graphs=graphs,
        ort_calls=sum(statistics.ort_calls for statistics in all_statistics),
        fallbacks=_distinct([*(graph.fallbacks for graph in graphs), *left]),
        arithmetic=Arithmetic.of(samples) if samples else None,
        places=tuple(costly_places(samples, all_statistics)),
        graph_breaks=_distinct(statistics.graph_breaks for statistics in all_statistics),
        limits_reached=_distinct(statistics.limits_reached for statistics in all_statistics),
        _has_profiled_steps={step.is_profiled for step in steps_of(all_statistics)} == {True},
    )


def _all_statistics_under(root: nn.Module) -> list[Statistics]:
    if not isinstance(root, nn.Module):
        raise TypeError(f"report() takes a torch.nn.Module, not a {type(root).__name__}.")
    owners = [*(module for _, module in named_tree(root)), *root.parameters()]
    all_statistics = list(filter(None, map(find_statistics, owners))) or filter(None, [find_enclosing_statistics(root)])
    return list(dict.fromkeys(all_statistics))


def _samples_of_a_step(models: Sequence[Statistics]) -> list[Sample]:
    """Those with gradients. If they show no work, as when it is all inside backward, the others too."""
    training = samples_of(models, in_training=True)
    return training if Arithmetic.of(training).total else samples_of(models, in_training=False) or training


def _outside_graphs(samples: Sequence[Sample]) -> list[Fallback]:
    """The operators that cost most come first."""
    counts = sum((sample.outside for sample in samples), Counter[Uncaptured]())
    return [
        Fallback(op, "it runs outside any graph: see the graph breaks", "")
        for (op, call, on_purpose), _ in counts.most_common()
        if not on_purpose and call != REPLAY
    ]


def _describe(place: Place) -> str:
    source = place.source and f", at {place.source}"
    return f"{math.ceil(100 * place.share)}% in {place.name}: {place.reason.rstrip('.')}{source}\n  {place.cure}"


def _distinct(groups: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(entry for group in groups for entry in group))


def _fallback_table(title: str, fallbacks: Sequence[Fallback]) -> str:
    """One row for each operator and reason, since a deep model repeats them in many places."""
    places = Counter((fallback.op, fallback.reason) for fallback in fallbacks)
    first = {(fallback.op, fallback.reason): fallback.source for fallback in reversed(fallbacks)}
    rows = [(*key, first[key] + f" and {count - 1} more" * (count > 1)) for key, count in places.items()]
    return _table((title, "reason", "source"), rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
