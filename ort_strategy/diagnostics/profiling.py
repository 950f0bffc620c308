"""Labels a sampled call for the profiler, and counts what the profiler has seen."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ort_strategy.diagnostics.arithmetic import OUR_FUNCTION, STEP, Sample, Uncaptured
from ort_strategy.diagnostics.flops import BACKWARD_FACTOR, PRODUCTS, evaluated, operations
from ort_strategy.torch_compat import profiler

_ON_PURPOSE = "ort_strategy::on_purpose"
_CALL = "ort_strategy::call of "
_IN_GRAPH = "ort_strategy::graph"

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
                sample.outside[_uncaptured(call)] += BACKWARD_FACTOR * evaluated(graph.total, sizes)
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
    return name.startswith(("aten::", "ort_strategy::")) or name.rpartition("::")[2] in PRODUCTS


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
    """For tracing, and other work of the package's own."""
    return contextlib.nullcontext() if active_sample.get() is None else profiler.paused()
