"""Where the arithmetic of a call ran. Only products, convolutions, attention and recurrent layers count.

A graph's is worked out from its operators. What runs outside graphs, or inside a custom operator, shows only to a
profiler. So a few calls are sampled.
"""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from ort_strategy.torch_compat import profiler

Count = Any
"""Multiplications and additions: a number, or an expression of sizes."""

BACKWARD_FACTOR = 2
"""What backward costs, as a multiple of forward, if every operand needs a gradient."""

REPLAY = "backward with create_graph=True or batched gradients"
STEP = "the code between the calls of modules"
OUR_FUNCTION = "ORTFunction"

_ON_PURPOSE = "ort_strategy::on_purpose"
_CALL = "ort_strategy::call of "
_IN_GRAPH = "ort_strategy::graph"
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}


def operations(name: str, operands: Sequence[Sequence[Any]], result: Sequence[Any] = ()) -> Count:
    """Of the operator `name`, from the shapes of its leading arguments and of its first result."""
    if (product := name.removesuffix("_")) in _PRODUCTS:
        left, right = operands[_PRODUCTS[product] :][:2]
        return 2 * math.prod(left) * right[-1]
    if name == "grouped_mm_fallback_backward":
        return BACKWARD_FACTOR * operations("_grouped_mm", operands)
    if name in ("recurrence", "recurrence_gradient"):
        return 2 * operands[0][0] * math.prod(operands[2])
    if name == "convolution":
        x, filters = operands[:2]
        # Each pixel of the smaller image meets every weight. With no result to go by, that is taken to be the input.
        is_transposed = not result or result[1] != filters[0]
        return 2 * x[0] * math.prod((x if is_transposed else result)[2:]) * math.prod(filters)
    if name == "convolution_backward":
        return BACKWARD_FACTOR * operations("convolution", operands[1:], operands[0])
    if name.startswith(("_scaled_dot_product", "attention")) and not name.endswith("_math"):
        is_backward = name.endswith(("backward", "gradient"))
        queries, keys, values = operands[is_backward:][:3]
        return (
            (BACKWARD_FACTOR if is_backward else 1) * 2 * math.prod(queries[:-1]) * keys[-2] * (keys[-1] + values[-1])
        )
    if name.startswith("mkldnn_rnn_layer"):
        x, *weights = operands[:3]
        return (
            (BACKWARD_FACTOR if name.endswith("backward") else 1) * 2 * math.prod(x[:-1]) * sum(map(math.prod, weights))
        )
    if name == "_cudnn_rnn":
        return 2 * math.prod(operands[0][:-1]) * math.prod(operands[3])
    return 0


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
        self.outside[Uncaptured("a whole graph", REPLAY, on_purpose=False)] += 2 * _value(graph.total, sizes)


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
                total += (whole := _value(graph.total, sizes))
                in_torch += min(_value(sum(graph.in_torch.values()), sizes), whole)
            custom += sample.in_custom_operators
            outside += sample.outside.total()
        return cls(total - in_torch, in_torch + custom, outside)

    @property
    def total(self) -> int:
        return self.on_ort + self.in_torch_kernels + self.outside


active_sample: ContextVar[Sample | None] = ContextVar("active_sample", default=None)


def can_sample() -> bool:
    return active_sample.get() is None and profiler.is_free()


def count_calls(calls: Sequence[profiler.OperatorCall], sample: Sample) -> None:
    """Add what the profiler has seen to the graphs that `sample` has noted."""
    # The profiler names a call of an autograd.Function after its class.
    functions = {call.name for call in calls if call.has_gradient and "::" not in call.name} - {OUR_FUNCTION}
    graphs = iter(sample.graphs)
    for call in calls:
        backward_in_python = torch.is_grad_enabled() and not functions.isdisjoint(_in_innermost_call(call))
        if call.name == _IN_GRAPH:
            graph, sizes = next(graphs)
            if backward_in_python:
                sample.outside[_uncaptured(call)] += BACKWARD_FACTOR * _value(graph.total, sizes)
            continue
        count = _operations_of(call)
        if not count or "aten::conv2d" in call.callers:
            continue
        if _IN_GRAPH not in call.callers:
            has_backward = call.has_gradient or backward_in_python
            sample.outside[_uncaptured(call)] += count * (1 + BACKWARD_FACTOR * has_backward)
        elif not all(map(_is_counted_in_graphs, call.callers[call.callers.index(_IN_GRAPH) :])):
            sample.in_custom_operators += count * (1 + BACKWARD_FACTOR * torch.is_grad_enabled())


def _operations_of(call: profiler.OperatorCall) -> int:
    """Other names are the user's own labels. The profiler does not know the sizes of nested and sparse tensors."""
    namespace, _, name = call.name.partition("::")
    if namespace != "aten" or call.is_sparse:
        return 0
    with contextlib.suppress(IndexError, ValueError):
        return call.flops if name == "conv2d" else operations(name, call.shapes)
    return 0


def _in_innermost_call(call: profiler.OperatorCall) -> Iterator[str]:
    """A module that a Function calls, as a reentrant checkpoint does, has a backward of its own."""
    return itertools.takewhile(lambda name: not name.startswith(_CALL), reversed(call.callers))


def _uncaptured(call: profiler.OperatorCall) -> Uncaptured:
    op = next((each for each in call.callers if each.startswith("aten::")), call.name)
    owner = next((each for each in reversed(call.callers) if each.startswith(_CALL)), STEP).removeprefix(_CALL)
    return Uncaptured(op, owner, _ON_PURPOSE in call.callers)


def _is_counted_in_graphs(name: str) -> bool:
    return name.startswith(("aten::", "ort_strategy::")) or name.rpartition("::")[2] in _PRODUCTS


def in_graph() -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(_IN_GRAPH)


def in_call(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(_CALL + name)


def shown_in_samples(op: Any) -> Callable[..., Any]:
    """From 2.15, the profiler does not see the call of an operator that is written in Python."""
    return op if getattr(op, "namespace", "aten") == "aten" else functools.partial(_call_by_name, op)


def _call_by_name(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if active_sample.get() is None:
        return op(*args, **kwargs)
    with torch.profiler.record_function(op.name().partition(".")[0]):
        return op(*args, **kwargs)


def on_purpose() -> contextlib.AbstractContextManager[Any]:
    """For code that the user has left in torch."""
    return contextlib.nullcontext() if active_sample.get() is None else torch.profiler.record_function(_ON_PURPOSE)


def not_sampled() -> contextlib.AbstractContextManager[Any]:
    """For tracing."""
    return contextlib.nullcontext() if active_sample.get() is None else profiler.paused()


def _value(count: Count, sizes: Mapping[sympy.Symbol, Any]) -> int:
    """A size that only backward finds out counts as 1."""
    count = sympy.sympify(count)
    return int(count.xreplace({symbol: sizes.get(symbol, 1) for symbol in count.free_symbols}))
