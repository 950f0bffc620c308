"""Where the arithmetic of a call ran.

A graph's is worked out from its operators. What runs outside graphs, or inside a custom operator, shows only to a
profiler. So a few calls are sampled.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy

from ort_strategy.diagnostics.flops import Count, evaluated

REPLAY = "backward with create_graph=True or batched gradients"
STEP = "the code between the calls of modules"
OUR_FUNCTION = "ORTFunction"


@dataclass
class GraphArithmetic:
    """Of one graph's forward and backward."""

    total: Count = 0
    in_torch: dict[str, Count] = field(default_factory=dict)
    """The part that has torch's kernels, for each pass that has been compiled."""


class Uncaptured(NamedTuple):
    """An operator that ran outside graphs."""

    op: str
    call: str
    """The innermost module or captured function that it ran for."""
    on_purpose: bool


@dataclass
class Sample:
    """One outermost call, or what a step does between such calls."""

    graphs: list[tuple[GraphArithmetic, Mapping[sympy.Symbol, Any]]] = field(default_factory=list)
    in_custom_operators: int = 0
    outside: Counter[Uncaptured] = field(default_factory=Counter)
    on_backward: Callable[[], None] = lambda: None
    """Called in the backward of each of its graphs."""

    def add_replay(self, graph: GraphArithmetic, sizes: Mapping[sympy.Symbol, Any]) -> None:
        """Torch runs the graph's forward and backward again, and then differentiates that backward."""
        self.outside[Uncaptured("a whole graph", REPLAY, on_purpose=False)] += 2 * evaluated(graph.total, sizes)


@dataclass(frozen=True)
class Arithmetic:
    """Floating-point operations of one step, forward and backward.

    Attributes:
        on_ort: In ONNX Runtime's kernels, or this package's.
        in_torch_kernels: In torch's kernels, called from a graph.
        outside: In code that was not captured. Its backward is taken as twice its forward.
    """

    on_ort: int
    in_torch_kernels: int
    outside: int

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Arithmetic":
        total = in_torch = custom = outside = 0
        for sample in samples:
            for graph, sizes in sample.graphs:
                total += (whole := evaluated(graph.total, sizes))
                in_torch += min(evaluated(sum(graph.in_torch.values()), sizes), whole)
            custom += sample.in_custom_operators
            outside += sample.outside.total()
        return cls(total - in_torch, in_torch + custom, outside)

    @property
    def total(self) -> int:
        return self.on_ort + self.in_torch_kernels + self.outside
