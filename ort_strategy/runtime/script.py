"""Writes a plan as one straight-line Python function, with a local variable for each slot.

The kernels push the interpreter out of the cache on every step, so walking a plan would cost a small model dearly.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from ort_strategy.diagnostics.profiling import shown_in_samples
from ort_strategy.ir.graph import leaves
from ort_strategy.runtime.plan import Plan, SessionCall, SessionStep, Slot, Stage, TorchStep
from ort_strategy.runtime.sizes import Bindings, evaluate
from ort_strategy.torch_compat.operators import is_view


def _lstm_layer(*args: Any) -> Any:
    """oneDNN returns what its backward needs only while gradients are on, and they are off while a plan runs."""
    with torch.enable_grad():
        return torch.ops.aten.mkldnn_rnn_layer(*[x.detach() if isinstance(x, torch.Tensor) else x for x in args])


_CALLERS: dict[Any, Callable[..., Any]] = {
    # Most torch steps are these views at the edge of a session, and torch's own bindings call them in half the time.
    torch.ops.aten.as_strided.default: torch.as_strided,
    torch.ops.aten.permute.default: torch.permute,
    torch.ops.aten.mkldnn_rnn_layer.default: _lstm_layer,
}


def as_function(
    plan: Plan, load: Callable[[SessionStep], SessionCall], stages: Sequence[Stage] = ()
) -> Callable[[list[Any], Bindings], Any]:
    """The function takes the plan's arguments and the values of its symbols, and gives its outputs.

    With `stages` it is a generator, which gives the outputs of each in turn.
    """
    script = _Script(load)
    source = "\n    ".join(["def run(arguments, bindings):", *script.body(plan, stages)])
    exec(compile(source, "<ort-strategy plan>", "exec"), script.names)
    # Left among its own globals, it would keep its sessions until the cycle collector ran.
    function: Callable[[list[Any], Bindings], Any] = script.names.pop("run")
    return function


def _last_steps(plan: Plan, stages: Sequence[Stage]) -> list[int]:
    """For each stage, the step after which nothing touches its outputs or its arguments any more."""
    last_use, bases = dict[int, int](), dict[int, int]()
    for time, step in enumerate(plan.steps):
        if isinstance(step, TorchStep) and is_view(step.op):
            bases.update(dict.fromkeys(step.writes, bases.get(step.reads[0], step.reads[0])))
        for slot in (*step.reads, *step.writes):
            last_use[slot] = last_use[bases.get(slot, slot)] = time
    slots = ([*stage.arguments, *_slots_of(plan, stage)] for stage in stages)
    ends = (max((last_use.get(bases.get(x, x), -1) for x in each), default=-1) for each in slots)
    return [*list(itertools.accumulate(ends, max))[:-1], len(plan.steps) - 1]


def _slots_of(plan: Plan, stage: Stage) -> set[int]:
    return {x.index for position in stage.outputs if isinstance(x := plan.outputs[position], Slot)}


class _Script:
    def __init__(self, load: Callable[[SessionStep], SessionCall]) -> None:
        self._load = load
        self.names: dict[str, Any] = {"evaluate": evaluate, "flatten": flatten}

    def body(self, plan: Plan, stages: Sequence[Stage]) -> Iterator[str]:
        yield f"{_slots(range(plan.arguments))} = arguments"
        yield "arguments.clear()"
        yield f"del {_slots(plan.unused_arguments)}"
        if not stages:
            yield from self._steps(plan.steps)
            yield f"return {self._expression(list(plan.outputs))}"
            return
        owners = {slot: stage for stage in stages for slot in _slots_of(plan, stage)}
        for stage, (start, end) in zip(stages, itertools.pairwise([-1, *_last_steps(plan, stages)]), strict=True):
            yield from self._steps(plan.steps[start + 1 : end + 1])
            # Autograd copies a gradient that anything else still holds.
            yield f"ready = [{self._expression([plan.outputs[position] for position in stage.outputs])}]"
            yield f"del {_slots(slot for slot in _slots_of(plan, stage) if owners[slot] is stage)}"
            yield "yield ready.pop()"

    def _steps(self, steps: Iterable[SessionStep | TorchStep]) -> Iterator[str]:
        for step in steps:
            yield from self._session_step(step) if isinstance(step, SessionStep) else self._torch_step(step)

    def _session_step(self, step: SessionStep) -> Iterator[str]:
        """The list holds the only references to the inputs that no later step reads."""
        yield f"inputs = {_slots(step.reads)}"
        yield f"del {_slots(set(step.releases) - set(step.writes))}"
        yield f"{_slots(step.writes)} = {self._name(self._load(step))}(inputs, bindings)"
        yield f"del inputs, {_slots(set(step.releases) & set(step.writes))}"

    def _torch_step(self, step: TorchStep) -> Iterator[str]:
        arguments = [*map(self._expression, step.args)]
        if step.kwargs:
            arguments.append(f"**{self._expression(step.kwargs)}")
        writes = _slots(step.writes)
        caller = _CALLERS.get(step.op) or shown_in_samples(step.op)
        yield f"{writes} = flatten({self._name(caller)}({', '.join(arguments)}))"
        for reading in step.binds:
            yield f"bindings[{self._name(reading.symbol)}] = {self._name(reading)}.take({writes})"
        yield f"del {_slots(step.releases)}"

    def _expression(self, item: Any) -> str:
        if isinstance(item, Slot):
            return f"slot{item.index}"
        if isinstance(item, sympy.Basic):
            return f"evaluate({self._name(item)}, bindings)"
        if not isinstance(item, list | tuple | dict):
            return self._name(item)
        if isinstance(item, dict):
            return "{" + ", ".join(f"{key!r}: {self._expression(value)}" for key, value in item.items()) + "}"
        parts = "".join(f"{self._expression(part)}, " for part in item)
        return f"[{parts}]" if isinstance(item, list) else f"({parts})"

    def _name(self, constant: Any) -> str:
        name = f"constant{len(self.names)}"
        self.names[name] = constant
        return name


def _slots(indices: Iterable[int]) -> str:
    return "[" + ", ".join(f"slot{index}" for index in indices) + "]"


def flatten(result: Any) -> Iterable[Any]:
    return (result,) if isinstance(result, torch.Tensor) else leaves(result)
