"""Every step between tracing and running, in order. A back end's `passes` say what it adds at each."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ort_strategy.compiler import reference
from ort_strategy.compiler.dumps import IRWriter
from ort_strategy.ir import Graph, Signature, TensorType, Value
from ort_strategy.ops import symbolic_for
from ort_strategy.ops.backend import Backend
from ort_strategy.ops.registrations import user_gradients, user_symbolics
from ort_strategy.options import Options
from ort_strategy.passes import gradients, selections, sparse_gradients
from ort_strategy.passes.linking import link
from ort_strategy.passes.lowering import Placement, lower
from ort_strategy.passes.partition import Backward, partition
from ort_strategy.passes.scheduling import schedule, shares_of_a_session
from ort_strategy.passes.sections import Section, sections_of
from ort_strategy.passes.specialisation import specialise
from ort_strategy.passes.subgraphs import with_subgraph
from ort_strategy.runtime.comparison import Reference
from ort_strategy.runtime.plan import Plan
from ort_strategy.torch_compat.operators import core_decompositions, is_composite

aten = torch.ops.aten


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    placement: Placement
    reference: Reference | None = None
    """What the first call is compared with, if the plan is not proven."""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator with a symbolic stays whole."""
    return {op: rule for op, rule in core_decompositions().items() if symbolic_for(op) is None}


@dataclass(frozen=True)
class Pipeline:
    backend: Backend
    options: Options
    writer: IRWriter

    def simplify(self, module: fx.GraphModule) -> None:
        """On Dynamo's graph. An operator that the user has redefined may not treat positions alike."""
        if not user_symbolics() and not user_gradients():
            selections.select_early(module, may_redraw=self.backend.fuses and not self.options.torch_rng)

    def overrides(self) -> dict[Any, Callable[..., Any]]:
        """What tracing calls in place of an operator. The user's registrations come before the package's."""
        substitutes = {aten.embedding_backward.default: sparse_gradients.embedding_backward, **self.backend.substitutes}
        table: dict[Any, Callable[..., Any]] = {
            op: functools.partial(substitute, self.options, self.backend) for op, substitute in substitutes.items()
        }
        table |= {op: functools.partial(with_subgraph, f) for op, f in user_symbolics().items() if is_composite(op)}
        for op, rule in user_gradients().items():
            table[op] = functools.partial(gradients.with_gradient, op, rule, table.get(op))
        return table

    def split(self, joint: Graph, signature: Signature) -> tuple[Graph, Backward]:
        passes = self.backend.passes
        self.writer.write("joint", "trace", joint)
        self._run([*passes.joint, sparse_gradients.mark_sparse_values], "joint", joint, joint)
        forward, backward = partition(joint, signature, self.backend.fuses, self.options.memory_budget)
        self.writer.write("forward", "partition", forward)
        self._run(passes.partitioned, "forward", forward, forward, backward)
        return forward, backward

    def compile_forward(self, graph: Graph, results: int | None, refusal: str | None) -> Compiled:
        """`results` is None if backward is not autograd's own. Given a `refusal`, every operator stays in torch."""
        if results is not None and refusal is None:
            graph = Graph.extract(graph.inputs, graph.nodes, graph.outputs)
            self._run(self.backend.passes.forward, "forward", graph, graph, results)
        return self._compile("forward", graph, (), refusal)

    def compile_backward(self, backward: Backward, present: tuple[bool, ...], refusal: str | None) -> Compiled:
        graph = specialise(backward, present)
        self.writer.write("backward", "specialise", graph)
        self._run(self.backend.passes.backward, "backward", graph, graph)
        return self._compile("backward", graph, backward.activations, refusal)

    def _compile(self, part: str, graph: Graph, activations: Collection[int], refusal: str | None) -> Compiled:
        compiled = self._plan(part, graph, activations, refusal)
        if self.backend.is_proven(compiled.plan):
            return compiled
        if obstacle := reference.obstacle_to_comparison(graph):
            return self._plan(part, graph, activations, obstacle)
        in_torch = self._plan(f"{part}_reference", graph, activations, "it is the reference").plan
        return Compiled(compiled.plan, compiled.placement, reference.reference_for(graph, in_torch))

    def _plan(self, part: str, graph: Graph, activations: Collection[int], refusal: str | None) -> Compiled:
        """`activations` are the positions of the inputs that are worth freeing early."""
        shares = shares_of_a_session([graph.inputs[position] for position in activations])
        if refusal is None and self.backend.reuses_sessions and (sections := sections_of(graph)):
            return self._plan_by_sections(part, graph, sections, shares)
        return self._lower_and_schedule(part, graph, [shares.get(x, 0) for x in graph.inputs], refusal)[0]

    def _plan_by_sections(
        self, part: str, graph: Graph, sections: Sequence[Section], shares: Mapping[Value, float]
    ) -> Compiled:
        """Sections that are alike are compiled once."""
        last_reader = {value: section for section in sections for value in section.inputs}
        known: dict[Hashable, tuple[Compiled, list[TensorType]]] = {}
        stored_as, compiled = dict[Value, TensorType](), list[Compiled]()
        for section in sections:
            types = tuple(stored_as.get(value, value.type) for value in section.inputs)
            own_shares = tuple(shares.get(x, 0) if last_reader[x] is section else 0 for x in section.inputs)
            if (key := (section.structure, types, own_shares)) not in known:
                name = f"{part}_section{len(known) + 1}"
                known[key] = self._lower_and_schedule(
                    name, section.extract(types), own_shares, None, len(section.passed)
                )
            result, passed_types = known[key]
            compiled.append(result)
            stored_as.update(zip(section.passed, passed_types, strict=True))
        plan = link(graph, self.backend.device, zip(sections, (each.plan for each in compiled), strict=True))
        return Compiled(plan, Placement.total([each.placement for each in compiled]))

    def _lower_and_schedule(
        self, part: str, graph: Graph, shares: Sequence[float], refusal: str | None, passed: int = 0
    ) -> tuple[Compiled, list[TensorType]]:
        """With the types of the last `passed` outputs, whose order in memory is lowering's choice."""
        g, placement = lower(graph, self.backend, refusal, passed)
        types = [value.type for value in g.graph.outputs[len(g.graph.outputs) - passed :]]
        self.writer.write(part, "lower", g.graph)
        self._run(self.backend.passes.lowered, part, g.graph, g)
        by_input = {value: share for value, share in zip(g.graph.inputs, shares, strict=True) if share}
        return Compiled(schedule(g.graph, self.backend, by_input, refused=refusal is not None), placement), types

    def _run(self, passes: Iterable[Callable[..., None]], part: str, graph: Graph, *arguments: Any) -> None:
        for each in passes:
            try:
                each(*arguments)
                graph.check()
            except Exception as error:
                error.add_note(f"in ort-strategy's pass {each.__module__}.{each.__name__}")
                raise
            self.writer.write(part, each.__name__, graph)
