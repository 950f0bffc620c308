"""Groups a lowered graph into as few sessions as it allows, and writes the plan."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ort_strategy.ir import SOURCES, VIEWS, Graph, Node, Value, layout_of, map_arguments, values_in
from ort_strategy.ir.usual_sizes import usual_bytes
from ort_strategy.ops.backend import Backend, Emitter
from ort_strategy.passes.lowering import runs_on_ort
from ort_strategy.passes.stages import fixed_bytes
from ort_strategy.runtime.plan import Plan, SessionStep, Slot, TorchStep
from ort_strategy.runtime.sizes import readings
from ort_strategy.torch_compat.operators import is_view

# Some sessions hold their inputs until they end. Cutting once this many activations are spent, about one transformer
# layer's worth, frees memory through backward nearly as eager does.
_SPENT_ACTIVATIONS_PER_SESSION = 12
# A convolutional net has a few that are far larger than the rest.
_SPENT_SHARE_PER_SESSION = 1 / 6


def schedule(graph: Graph, backend: Backend, shares: Mapping[Value, float] = {}, *, refused: bool = False) -> Plan:
    """`shares` are `shares_of_a_session`, for the inputs that nothing but this plan keeps alive.

    If the graph was `refused`, no session calls torch's operators for it.
    """

    def emitter_for(node: Node) -> Emitter | None:
        return None if refused and not runs_on_ort(node) else backend.emitter_for(node)

    nodes = [node for node in graph.nodes if node.op not in VIEWS and node.op not in SOURCES]
    nodes = _with_early_outputs(nodes) if graph.gradients else nodes
    gradients = values_in(graph.outputs) if graph.gradients else []
    shares_of_a_stage = {value: fixed_bytes(value) / backend.least_stage_bytes for value in gradients}
    groups = list(_groups(nodes, emitter_for, shares, shares_of_a_stage))
    slots = _Slots(graph.inputs)
    last_reader = {value: index for index, group in enumerate(groups) for node in group for value in _reads(node)}
    last_reader.update(dict.fromkeys(values_in(graph.outputs), len(groups)))

    steps: list[SessionStep | TorchStep] = []
    for index, group in enumerate(groups):
        if emitter := emitter_for(group[0]):
            results = [
                value for node in group for value in values_in(node.outputs) if last_reader.get(value, index) > index
            ]
            model, inputs = emitter.emit(group, results)
            steps.append(SessionStep(model, slots.of(inputs), slots.assign(results)))
        else:
            (node,) = group
            args, kwargs = slots.refer((node.args, node.kwargs))
            binds = tuple(readings(node.outputs)[symbol] for symbol in node.binds)
            steps.append(TorchStep(node.op, args, kwargs, slots.of(node.inputs), slots.assign(node.outputs), binds))
    return Plan.of(backend.device, len(graph.inputs), steps, slots.refer(graph.outputs))


def _with_early_outputs(nodes: list[Node]) -> list[Node]:
    """The last copies and views of gradients come at a graph's end. Each moves up, so that it can be handed on."""
    read = {value for node in nodes if not is_view(node.op) for value in _reads(node)}
    for node in reversed(nodes):
        if is_view(node.op) and not read.isdisjoint(node.outputs):
            read.update(_reads(node))
    times: dict[Node | None, tuple[int, int]] = {}
    sizes_known_at = 0
    for time, node in enumerate(nodes):
        sizes_known_at = time if node.binds else sizes_known_at
        is_last = not node.ordered and read.isdisjoint(node.outputs)
        ready = [times[value.node][0] for value in _reads(node) if value.node in times] if is_last else []
        times[node] = max(*ready, sizes_known_at) if ready else time, time
    return sorted(nodes, key=times.__getitem__)


def _reads(node: Node) -> list[Value]:
    """A session repeats the views it needs, so what it reads is their bases."""
    return [layout_of(value).base for value in node.inputs]


def _groups(
    nodes: list[Node],
    emitter_for: Callable[[Node], Emitter | None],
    shares: Mapping[Value, float],
    shares_of_a_stage: Mapping[Value, float],
) -> Iterator[list[Node]]:
    """Sessions and single torch nodes, in an order that they can run in.

    Session nodes keep their order. A torch node goes before the open session if it can, and otherwise waits
    behind it until a session node needs it. A session that holds its inputs ends in order to free them, and any other
    in order to hand on its gradients.
    """
    last_reader = {value: node for node in nodes for value in _reads(node) if value in shares}
    session: list[Node] = []
    waiting: list[Node] = []
    in_session: set[Node | None] = set()
    in_waiting: set[Node | None] = set()
    held = 0.0
    current: Emitter | None = None

    def close() -> Iterator[list[Node]]:
        nonlocal session, held
        yield from filter(None, [session, *([node] for node in waiting)])
        session, held = [], 0.0
        for collection in (waiting, in_session, in_waiting):
            collection.clear()

    for node in nodes:
        reads = _reads(node)
        producers = {value.node for value in reads}
        if emitter := emitter_for(node):
            if emitter != current or producers & in_waiting or held >= 1 or _follows_any(node, waiting):
                yield from close()
            current = emitter
            session.append(node)
            in_session.add(node)
            if emitter.holds_inputs:
                held += sum(shares[value] for value in set(reads) if last_reader.get(value) is node)
            else:
                held += sum(shares_of_a_stage.get(value, 0) for value in values_in(node.outputs))
        elif producers & in_session or producers & in_waiting or _follows_any(node, session, waiting):
            waiting.append(node)
            in_waiting.add(node)
            if node.binds:
                yield from close()
        else:
            yield [node]
    yield from close()


def shares_of_a_session(activations: Collection[Value]) -> dict[Value, float]:
    """How much of what one session may hold each takes up."""
    sizes = {value: usual_bytes(value) for value in activations}
    most = _SPENT_SHARE_PER_SESSION * sum(sizes.values()) if len(sizes) > _SPENT_ACTIVATIONS_PER_SESSION else math.inf
    return {value: max(1 / _SPENT_ACTIVATIONS_PER_SESSION, size / most) for value, size in sizes.items()}


def _follows_any(node: Node, *groups: list[Node]) -> bool:
    """Whether `node` has an effect that must come after one of theirs."""
    return node.ordered and any(other.ordered for group in groups for other in group)


class _Slots:
    def __init__(self, inputs: list[Any]) -> None:
        self.count = 0
        self._indices: dict[Value, int] = {}
        self.assign(inputs)

    def assign(self, items: Collection[Any]) -> tuple[int, ...]:
        indices = tuple(range(self.count, self.count + len(items)))
        self._indices.update(
            (item, index) for item, index in zip(items, indices, strict=True) if isinstance(item, Value)
        )
        self.count += len(items)
        return indices

    def of(self, values: Collection[Value]) -> tuple[int, ...]:
        return tuple(self._indices[value] for value in values)

    def refer(self, arguments: Any) -> Any:
        return map_arguments(lambda item: Slot(self._indices[item]) if isinstance(item, Value) else item, arguments)
