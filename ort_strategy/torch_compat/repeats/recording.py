"""What Dynamo does while it traces one call of a block."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import LazyVariableTracker, VariableTracker
from torch._dynamo.variables.base import AttributeMutationNew, MutationType, ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Source

from ort_strategy.torch_compat.dynamo import is_literal, known
from ort_strategy.torch_compat.guard_facts import Same, constant
from ort_strategy.torch_compat.modes import computing_mode
from ort_strategy.torch_compat.names import around
from ort_strategy.torch_compat.patches.lengths import lengths_read
from ort_strategy.torch_compat.shapes import expression_of, layout_expressions
from ort_strategy.torch_compat.sources import untagged

SEQUENCES = (variables.TupleVariable, variables.ListVariable)


class Unrepeatable(Exception):
    """A call may do something else than an earlier one did."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unrepeatable(otherwise)


def is_new(variable: VariableTracker) -> bool:
    """Whether its object was made in this frame."""
    return isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)


def kind_of(node: fx.Node) -> Hashable:
    """All that Python can learn of a node's value without its data."""
    x = node.meta.get("example_value")
    if not isinstance(x, torch.Tensor):
        return expression_of(x)
    flags = x.requires_grad, x.is_leaf, x._is_view(), x.is_conj(), x.is_neg()
    return (
        Same(x) if x.layout is not torch.strided or x.is_nested else (x.dtype, x.device, flags, layout_expressions(x))
    )


@dataclass(frozen=True)
class Change:
    """One that the frame makes to a Python object."""

    variable: VariableTracker
    attribute: str | None
    before: VariableTracker | None
    """What the frame had last put in that attribute."""

    def is_undone(self, effects: SideEffects) -> bool:
        if self.before is None or self.attribute is None:
            return False
        before, now = known(self.before), known(effects.store_attr_mutations[self.variable][self.attribute])
        are_constants = is_literal(before) and is_literal(now)
        return constant(before.value) == constant(now.value) if are_constants else before is now


def lasting(changes: Sequence[Change], effects: SideEffects) -> list[Change]:
    """The first of those to each place, unless the place has what it had before."""
    firsts = {(id(x.variable), x.attribute): x for x in reversed(changes)}
    return [x for x in firsts.values() if not x.is_undone(effects)]


@dataclass(frozen=True)
class Call:
    tx: Any
    module: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def source(self) -> Source:
        return untagged(self.module.source)

    def arguments(self) -> tuple[Hashable, list[Any]]:
        """What two calls must have in common, and the tensors and sizes in which they may differ."""
        leaves: list[Any] = []

        def outline(item: Any) -> Hashable:
            kind = type(item := known(item))
            if kind in (variables.TensorVariable, variables.SymNodeVariable) and not self._has_attributes(item):
                leaves.append(item)
                first = next(i for i, leaf in enumerate(leaves) if leaf.as_proxy().node is item.as_proxy().node)
                return first, item.python_type(), kind_of(item.as_proxy().node)
            if is_literal(item):
                return constant(item.value)
            if kind in SEQUENCES and item.source is None:
                return kind, *map(outline, item.items)
            if kind is variables.ConstDictVariable and item.source is None:
                return kind, *((outline(key.vt), outline(value)) for key, value in item.items.items())
            return Same(item._cache if issubclass(kind, LazyVariableTracker) else item)

        return (tuple(map(outline, [*self.args, *self.kwargs.values()])), tuple(self.kwargs)), leaves

    def context(self) -> Hashable:
        return computing_mode(), *map(Same, self.tx.symbolic_torch_function_state.mode_stack)

    def _has_attributes(self, tensor: VariableTracker) -> bool:
        return tensor in self.tx.output.side_effects.store_attr_mutations


class Recording:
    """It starts before the call is traced. `changes` is the frame's log, of which it leaves only what lasts."""

    def __init__(self, call: Call, changes: list[Change]) -> None:
        self.call, self.context, self.callers = call, call.context(), dict(call.tx.nn_module_stack)
        self.built: list[tuple[Source, Any, VariableTracker]] = []
        """What it read from outside the frame."""
        self._changes, self._first_change = changes, len(changes)
        self._touched, self._made = [*call.args, *call.kwargs.values()], list[MutationType]()
        self._kinds = [kind_of(leaf.as_proxy().node) for leaf in call.arguments()[1]]
        self._last_node = next(iter(reversed(call.tx.output.graph.nodes)), None)
        self._effects = _effects(call.tx.output)

    def watch(self, trace: Callable[[], VariableTracker]) -> VariableTracker:
        touched, made = self._touched, self._made

        def note_touch(original: Callable[..., Any], owner: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
            touched.append(variable)
            return original(owner, variable, *args, **kwargs)

        def note_made(original: Callable[..., None], mutation_type: MutationType, *args: Any, **kwargs: Any) -> None:
            made.append(mutation_type)
            original(mutation_type, *args, **kwargs)

        def note_built(original: Callable[..., Any], builder: VariableBuilder, value: Any) -> Any:
            self.built.append((builder.source, value, variable := original(builder, value)))
            return variable

        with (
            around(InstructionTranslatorBase, "push", note_touch),
            around(SideEffects, "load_attr", note_touch),
            around(MutationType, "__init__", note_made),
            around(VariableBuilder, "__call__", note_built),
        ):
            self.result = trace()
        return self.result

    def finish(self) -> None:
        call, output, changes = self.call, self.call.tx.output, self._changes
        later = itertools.takewhile(lambda node: node is not self._last_node, reversed(output.graph.nodes))
        self.nodes = [node for node in later if node.op != "placeholder"][::-1]
        self.outline, self.leaves = call.arguments()
        self.touched = _with_items([*self._touched, *(variable for *_, variable in self.built)])
        own = set(map(id, self._made))
        made = lasting(changes[self._first_change :], output.side_effects)
        outer = [x for x in made if not (is_new(x.variable) and id(x.variable.mutation_type) in own)]
        changes[self._first_change :] = outer
        self.changes_seen = len(changes)
        self.is_pure = (
            self.changes_seen == self._first_change
            and (_effects(output), call.context()) == (self._effects, self.context)
            and self._kinds == [kind_of(leaf.as_proxy().node) for leaf in self.leaves]
        )

    def objects(self) -> set[int]:
        """The `id` of each object from outside the frame that it may have compared with another."""
        lazy = (x.peek_value() for x in self.touched.values() if issubclass(type(x), LazyVariableTracker))
        tracked = self.call.tx.output.side_effects.id_to_variable
        return {*map(id, lazy), *(key for key, variable in tracked.items() if id(known(variable)) in self.touched)}


def _effects(output: Any) -> Hashable:
    """Those that are no change to a variable, and that nodes alone would not repeat."""
    shapes = output.shape_env
    unbacked = len(shapes.var_to_range) - len(shapes.backed_var_to_val)
    tables = output.side_effects.tensor_hooks, output.backward_state, output.random_calls
    return *map(len, tables), unbacked, len(lengths_read(output))


def _with_items(found: Iterable[Any]) -> dict[int, Any]:
    """These variables and all that their containers hold, by `id`."""
    seen, pending = {}, list(found)
    while pending:
        if id(variable := known(pending.pop())) not in seen:
            seen[id(variable)] = variable
            fields = vars(variable)
            items = fields.get("items")
            if isinstance(items, dict):
                pending += [*(key.vt for key in items), *items.values()]
            elif isinstance(items, list | tuple):
                pending += items
            # A subclass of a container keeps the container's variable in one of these.
            pending += [x for name, x in fields.items() if name.endswith("_vt") and x is not None]
    return seen
