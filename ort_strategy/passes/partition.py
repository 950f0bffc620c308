"""Splits a joint graph into forward and backward, choosing which values to save and which to compute again."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from ort_strategy.ir import Graph, Node, Signature, Value, values_in
from ort_strategy.ir.graph import substitute
from ort_strategy.ops.random import DROPOUT_MASK
from ort_strategy.passes.budget import within_budget
from ort_strategy.passes.predicates import is_free, is_only_fused, is_pointwise
from ort_strategy.runtime.saved_tensors import Saving, dependence

aten = torch.ops.aten


@dataclass(frozen=True)
class Backward:
    """A backward graph. Its inputs are the saved values, then the gradients of the differentiable results."""

    graph: Graph
    saved: int
    activations: tuple[int, ...]
    """The positions of the saved values that forward computed, as against those it was given."""
    saving: Saving


def partition(joint: Graph, signature: Signature, fuses: bool, budget: float) -> tuple[Graph, Backward]:
    """The forward graph returns the results, then the saved values.

    `fuses` says that pointwise work is near free. `budget` is the share of the activations to keep.
    """
    arguments, tangents = joint.inputs[: signature.arguments], joint.inputs[signature.arguments :]
    results, gradients = joint.outputs[: signature.results], joint.outputs[signature.results :]
    forward = [node for node in joint.nodes if not node.origin.backward]
    backward = [node for node in joint.nodes if node.origin.backward]

    available = set(values_in([arguments, [node.outputs for node in forward]]))
    needed = available.intersection([*(value for node in backward for value in node.inputs), *values_in(gradients)])
    kept = _past_repeated_nodes(needed, forward)
    if fuses and tangents:
        kept.update(node.args[0] for node in forward if node.op is DROPOUT_MASK)  # A seed stands for a whole mask.
        kept -= _cheap_to_derive(kept, joint, forward)
    if budget < 1:
        kept = within_budget(kept, forward, results, budget)
    saved = [value for value in values_in([arguments, [node.outputs for node in forward]]) if value in kept]

    forward_graph = Graph.extract(arguments, forward, [*results, *saved])
    _copy_mutated_arguments(forward_graph, signature)
    forward_graph.prune()
    nodes = _with_recomputation(backward, gradients, forward, kept)
    activations = tuple(position for position, value in enumerate(saved) if value.node)
    backward_graph = Graph.extract([*saved, *tangents], nodes, gradients)
    statistics = {x for node in forward if "batch_norm" in str(node.op) for x in values_in(node.args[3:5])}
    given = [(position, value) for position, value in enumerate(saved) if not value.node]
    saving = Saving(
        tuple(position for position, value in given if value not in needed),
        tuple(position for position, value in given if value in statistics),
        *dependence(backward_graph, len(saved)),
    )
    return forward_graph, Backward(backward_graph, len(saved), activations, saving)


def _is_always_repeated(node: Node) -> bool:
    return is_free(node) or (node.origin.checkpointed and not node.ordered)


def _past_repeated_nodes(needed: Collection[Value], forward: list[Node]) -> set[Value]:
    """What to keep so that `needed` can be had, if views and checkpointed regions run again."""
    kept = set(needed)
    for node in reversed(forward):
        if _is_always_repeated(node) and not kept.isdisjoint(values_in(node.outputs)):
            kept.difference_update(values_in(node.outputs))
            kept.update(node.inputs)
    return kept


def _cheap_to_derive(kept: set[Value], joint: Graph, forward: list[Node]) -> set[Value]:
    """Kept values that follow pointwise from other kept ones, and that backward only uses pointwise.

    Computing them again happens inside a fused kernel, which is quicker than writing and reading them.
    """
    users = joint.users()
    derivable, dropped = set(kept), set[Value]()
    for node in forward:
        if (is_pointwise(node) or is_free(node)) and derivable.issuperset(node.inputs):
            derivable.update(values_in(node.outputs))
            dropped.update(value for value in values_in(node.outputs) if value in kept and is_only_fused(value, users))
    return dropped


def _with_recomputation(
    backward: list[Node], gradients: list[Value], forward: list[Node], kept: set[Value]
) -> list[Node]:
    """The backward nodes, each preceded by the forward nodes that it is first to need again."""
    pending = {node: position for position, node in enumerate(forward)}

    def missing(values: list[Value]) -> list[Node]:
        found: dict[Node, int] = {}
        while values:
            value = values.pop()
            if value not in kept and value.node in pending:
                assert value.node is not None
                found[value.node] = pending.pop(value.node)
                values += value.node.inputs
        return sorted(found, key=found.__getitem__)

    return [step for node in backward for step in [*missing(list(node.inputs)), node]] + missing(values_in(gradients))


def _copy_mutated_arguments(forward: Graph, signature: Signature) -> None:
    """An argument that is changed in place no longer holds the value that backward needs."""
    saved = forward.outputs[signature.results :]
    for argument in (forward.inputs[position] for position in signature.mutated):
        if argument in saved:
            origin = replace(forward.nodes[-1].origin, op=str(aten.clone.default))
            copy = forward.add(aten.clone.default, [argument], [replace(argument.type, dense=True)], origin).output
            saved = substitute(saved, {argument: copy})
    forward.outputs[signature.results :] = saved
