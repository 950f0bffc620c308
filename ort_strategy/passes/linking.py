"""Joins a graph's sections again: their plans, or else their lowered graphs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ort_strategy.ir import Graph, Value, map_arguments, values_in
from ort_strategy.ir.graph import substitute
from ort_strategy.passes.sections import Section
from ort_strategy.runtime.plan import Plan, SessionStep, Slot, TorchStep


def inline(graph: Graph, lowered: Iterable[tuple[Section, Graph]]) -> Graph:
    """One lowered graph with the inputs and outputs of `graph`. A part that comes several times is copied."""
    stored = {value: Value(value.type) for value in values_in(graph.inputs)}
    whole, outputs = Graph(substitute(graph.inputs, stored), gradients=graph.gradients), dict[Value, Value]()
    lowered_from: dict[Graph, Section] = {}
    for section, part in lowered:
        pairs = zip(lowered_from.setdefault(part, section).nodes, section.nodes, strict=True)
        origins = {first.origin: own.origin for first, own in pairs}
        copies = dict(zip(part.inputs, map(stored.__getitem__, section.inputs), strict=True))
        whole.nodes += [node.copy(copies, origins.get(node.origin)) for node in part.nodes]
        results = substitute(part.outputs, copies)
        outputs.update(zip(section.outputs, results, strict=False))
        stored.update(zip(section.passed, results[len(section.outputs) :], strict=True))
    whole.outputs = substitute(graph.outputs, outputs)
    return whole


def link(graph: Graph, device: torch.device, plans: Iterable[tuple[Section, Plan]]) -> Plan:
    """A plan that comes several times has its steps copied, and they share its models.

    A plan's slots are its arguments, and then what each step writes in turn.
    """
    slots = {value: slot for slot, value in enumerate(graph.inputs) if isinstance(value, Value)}
    outputs: dict[Value, Slot] = {}
    steps: list[SessionStep | TorchStep] = []
    count = len(graph.inputs)
    for section, plan in plans:
        own = sum(len(step.writes) for step in plan.steps)
        moved = [*map(slots.__getitem__, section.inputs), *range(count, count + own)]
        count += own
        steps += (_moved(step, moved) for step in plan.steps)
        results = [moved[output.index] for output in plan.outputs]
        outputs.update(zip(section.outputs, map(Slot, results), strict=False))
        slots.update(zip(section.passed, results[len(section.outputs) :], strict=True))
    returned = [outputs[item] if isinstance(item, Value) else item for item in graph.outputs]
    return Plan.of(device, len(graph.inputs), steps, returned)


def _moved(step: SessionStep | TorchStep, slots: list[int]) -> SessionStep | TorchStep:
    def refer(item: Any) -> Any:
        return Slot(slots[item.index]) if isinstance(item, Slot) else item

    step = replace(step, reads=tuple(slots[x] for x in step.reads), writes=tuple(slots[x] for x in step.writes))
    if isinstance(step, SessionStep):
        return step
    return replace(step, args=map_arguments(refer, step.args), kwargs=map_arguments(refer, step.kwargs))
