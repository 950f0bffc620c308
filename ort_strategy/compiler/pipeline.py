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
from ort_strategy.passes.linking import inline, link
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


@dataclass(frozen=True, eq=False)
class _Lowered:
    graph: Graph
    placement: Placement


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
        if refusal is not None or not (sections := sections_of(graph)):
            whole = self._lower(part, graph, refusal)
        elif self.backend.reuses_sessions:
            return self._link(graph, self._lower_sections(part, sections), shares)
        else:
            whole = self._inline(part, graph, self._lower_sections(part, sections))
        self._run(self.backend.passes.whole, part, whole.graph, whole.graph)
        return Compiled(self._schedule(whole, [shares.get(x, 0) for x in graph.inputs], refusal), whole.placement)

    def _lower(self, part: str, graph: Graph, refusal: str | None, passed: int = 0) -> _Lowered:
        g, placement = lower(graph, self.backend, refusal, passed)
        self.writer.write(part, "lower", g.graph)
        self._run(self.backend.passes.lowered, part, g.graph, g)
        return _Lowered(g.graph, placement)

    def _lower_sections(self, part: str, sections: Sequence[Section]) -> list[tuple[Section, _Lowered]]:
        """Those that are alike are lowered once. How a value that is passed on lies in memory is lowering's choice."""
        known: dict[Hashable, _Lowered] = {}
        stored_as, parts = dict[Value, TensorType](), []
        for section in sections:
            types = tuple(stored_as.get(value, value.type) for value in section.inputs)
            if (lowered := known.get(key := (section.structure, types))) is None:
                name = f"{part}_section{len(known) + 1}"
                lowered = known[key] = self._lower(name, section.extract(types), None, len(section.passed))
            passed = lowered.graph.outputs[len(section.outputs) :]
            stored_as.update((old, new.type) for old, new in zip(section.passed, passed, strict=True))
            parts.append((section, lowered))
        return parts

    def _link(self, graph: Graph, parts: Sequence[tuple[Section, _Lowered]], shares: Mapping[Value, float]) -> Compiled:
        """Sections that are alike run the same sessions."""
        last_reader = {value: section for section, _ in parts for value in section.inputs}
        scheduled, plans = functools.cache(self._schedule), []
        for section, lowered in parts:
            own_shares = tuple(shares.get(x, 0) if last_reader[x] is section else 0 for x in section.inputs)
            plans.append((section, scheduled(lowered, own_shares)))
        return Compiled(link(graph, self.backend.device, plans), Placement.total([x.placement for _, x in parts]))

    def _inline(self, part: str, graph: Graph, parts: Sequence[tuple[Section, _Lowered]]) -> _Lowered:
        whole = inline(graph, [(section, lowered.graph) for section, lowered in parts])
        self.writer.write(part, "inline", whole)
        return _Lowered(whole, Placement.total([x.placement for _, x in parts]))

    def _schedule(self, lowered: _Lowered, shares: Sequence[float], refusal: str | None = None) -> Plan:
        by_input = {value: share for value, share in zip(lowered.graph.inputs, shares, strict=True) if share}
        return schedule(lowered.graph, self.backend, by_input, refused=refusal is not None)

    def _run(self, passes: Iterable[Callable[..., None]], part: str, graph: Graph, *arguments: Any) -> None:
        for each in passes:
            try:
                each(*arguments)
                graph.check()
            except Exception as error:
                error.add_note(f"in ort-strategy's pass {each.__module__}.{each.__name__}")
                raise
            self.writer.write(part, each.__name__, graph)
