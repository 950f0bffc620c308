"""Graphs of operators in execution order. One structure serves ATen graphs and lowered ones."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy

from ort_strategy.ir.types import TensorType


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a node comes from."""

    op: str = ""
    source: str = ""
    module: str = ""
    backward: bool = False
    checkpointed: bool = False
    """Whether backward computes the result again, as it does where the user checkpoints."""
    block: int | None = None
    """The number of the call, if it is in a repeated block."""


@dataclass(eq=False, repr=False)
class Value:
    """A graph's input or a node's result."""

    type: TensorType
    node: "Node | None" = None

    @property
    def op(self) -> Any:
        """The operator that makes this value, or None for an input."""
        return self.node.op if self.node else None

    def __repr__(self) -> str:
        return f"<{self.op or 'input'}: {self.type}>"


_CONTAINERS = (list, tuple, dict)
_WITH_VALUES = (Value, *_CONTAINERS)
_NOWHERE = Origin()


def map_arguments(function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply `function` to every leaf of nested lists, tuples and dicts."""
    if not isinstance(arguments, _CONTAINERS):
        return function(arguments)
    if isinstance(arguments, dict):
        return {key: map_arguments(function, item) for key, item in arguments.items()}
    items = [map_arguments(function, x) if isinstance(x, _CONTAINERS) else function(x) for x in arguments]
    return items if isinstance(arguments, list) else tuple(items)


def leaves(arguments: Any) -> Iterator[Any]:
    if isinstance(arguments, _CONTAINERS):
        for item in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from leaves(item)
    else:
        yield arguments


def exact(leaf: Hashable) -> Hashable:
    """An argument as a key. Python takes 1, 1.0 and True as equal, 0.0 as -0.0, and NaN as unequal to itself."""
    return ("text", repr(leaf)) if isinstance(leaf, bool | float | complex) else leaf


def values_in(arguments: Any) -> list[Value]:
    """The leaves that are values."""
    if not isinstance(arguments, _CONTAINERS):
        return [arguments] if isinstance(arguments, Value) else []
    found = []
    for item in arguments.values() if isinstance(arguments, dict) else arguments:
        if isinstance(item, Value):
            found.append(item)
        elif isinstance(item, _CONTAINERS) and item:
            found += values_in(item)
    return found


def substitute(arguments: Any, replacements: Mapping[Value, Any]) -> Any:
    """`map_arguments` without a call for each leaf, since every copy of a graph does this for every node."""
    if not isinstance(arguments, _CONTAINERS):
        return replacements.get(arguments, arguments) if isinstance(arguments, Value) else arguments
    if isinstance(arguments, dict):
        return {key: substitute(item, replacements) for key, item in arguments.items()}
    items = [substitute(x, replacements) if isinstance(x, _WITH_VALUES) else x for x in arguments]
    return items if isinstance(arguments, list) else tuple(items)


class Node:
    """One call. Arguments are values, sympy expressions and Python constants, in any nesting."""

    def __init__(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outputs: tuple[Any, ...],
        origin: Origin = _NOWHERE,
        ordered: bool = False,
        binds: tuple[sympy.Symbol, ...] = (),
    ) -> None:
        self.op, self.origin = op, origin
        self.outputs = outputs
        """The flattened results: a value for a tensor, and a sympy expression or None for anything else."""
        self.ordered = ordered
        """Whether it has an effect, such as drawing random numbers: it is never dropped, repeated or reordered."""
        self.binds = binds
        """Symbols whose values are read off the results, like the length of `nonzero`'s."""
        self._take(args, kwargs)
        for value in values_in(outputs):
            value.node = self

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.inputs = tuple(values_in(args) + values_in(kwargs) if kwargs else values_in(args))
        """The values among its arguments. Every pass asks for them, so arguments are replaced, never changed."""

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        self._take(args, self._kwargs)

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._kwargs

    @kwargs.setter
    def kwargs(self, kwargs: dict[str, Any]) -> None:
        self._take(self._args, kwargs)

    def read_instead(self, replacements: Mapping[Value, Any]) -> None:
        if not replacements.keys().isdisjoint(self.inputs):
            self._take(*substitute((self._args, self._kwargs), replacements))

    def copy(self, copies: dict[Value, Value], origin: Origin | None = None) -> "Node":
        """It reads the `copies` of this one's inputs, and its results join them unless they have copies already."""
        args, kwargs = substitute(self.args, copies), substitute(self.kwargs, copies) if self.kwargs else {}
        outputs = tuple([Value(x.type) if isinstance(x, Value) else x for x in self.outputs])
        for old, new in zip(self.outputs, outputs, strict=True):
            if isinstance(old, Value):
                copies.setdefault(old, new)
        return Node(self.op, args, kwargs, outputs, origin or self.origin, self.ordered, self.binds)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"<{self.op} at {self.origin.source or '?'}>"


@dataclass(frozen=True)
class Signature:
    """How the inputs and outputs of a joint graph divide.

    The inputs are the arguments, then a gradient for each differentiable result. The outputs are the results, then a
    gradient for each argument. Results include the new values of the arguments that are changed in place.
    """

    arguments: int
    results: int
    differentiable: tuple[int, ...]
    """The positions of the results that take a gradient. Without any, the graph has no backward."""
    mutated: tuple[int, ...]
    """The positions of the arguments that are changed in place."""


@dataclass(eq=False)
class Graph:
    """A pure function of its inputs, apart from its ordered nodes."""

    inputs: list[Any] = field(default_factory=list)
    """One entry an argument: a value for a tensor, and a sympy expression or None for anything else."""
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    gradients: int = 0
    """How many of the last inputs are incoming gradients, in a backward graph."""

    def add(self, op: Any, args: Sequence[Any], types: Sequence[TensorType], origin: Origin, **kwargs: Any) -> Node:
        """Append a node with new values of the given types."""
        node = Node(op, tuple(args), kwargs, tuple(map(Value, types)), origin)
        self.nodes.append(node)
        return node

    def users(self) -> defaultdict[Value, list[Node]]:
        """The nodes that read each value. Being an output of the graph does not count."""
        users = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and everything that is computed from any of them."""
        found = set(values)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(values_in(node.outputs))
        return found

    def downstream_of_gradients(self) -> set[Value]:
        return self.downstream(self.inputs[len(self.inputs) - self.gradients :])

    def reconnect(self, replacements: Mapping[Value, Value]) -> None:
        """Read stand-ins in place of some values. Nodes that are then needed earlier move up, and unused ones go."""
        self.outputs = substitute(self.outputs, replacements)
        waiting, pending, self.nodes = set(self.nodes), self.nodes[::-1], []
        while pending:
            node = pending[-1]
            node.read_instead(replacements)
            if needed := [value.node for value in node.inputs if value.node and value.node in waiting]:
                pending += needed
            elif pending.pop() in waiting:
                waiting.remove(node)
                self.nodes.append(node)
        self.prune()

    def rewrite(self, rule: Callable[[Node], Value | Sequence[Any] | None]) -> None:
        """Offer each node to `rule`, which returns None to keep it or else stand-ins for its outputs.

        Nodes that the rule adds to the graph go in the visited node's place. Whatever falls out of use is dropped.
        """
        visited, self.nodes = self.nodes, []
        replacements: dict[Value, Any] = {}
        for node in visited:
            node.read_instead(replacements)
            stand_ins = rule(node)
            if stand_ins is None:
                self.nodes.append(node)
            else:
                pairs = zip(node.outputs, [stand_ins] if isinstance(stand_ins, Value) else stand_ins, strict=True)
                replacements.update((old, new) for old, new in pairs if isinstance(old, Value))
        self.outputs = substitute(self.outputs, replacements)
        self.prune()

    def prune(self) -> None:
        """Drop the nodes that neither reach an output nor have an effect."""
        live = set(values_in(self.outputs))
        kept = []
        for node in reversed(self.nodes):
            if node.ordered or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
        self.nodes = kept[::-1]

    @classmethod
    def extract(cls, inputs: Iterable[Any], nodes: Iterable[Node], outputs: Iterable[Any]) -> "Graph":
        """A graph of its own, copied from part of another. `inputs` may be any values of that other."""
        inputs = list(inputs)
        copies = {value: Value(value.type) for value in values_in(inputs)}
        # A result that was made an input stays one, though its siblings are computed again.
        copied = [node.copy(copies) for node in nodes]
        return cls(substitute(inputs, copies), copied, substitute(list(outputs), copies))

    def check(self) -> None:
        """Raise unless every value is defined before it is used."""
        defined = set(values_in(self.inputs))
        for node in self.nodes:
            if not defined.issuperset(node.inputs):
                raise AssertionError(f"{node} reads a value that is not defined before it")
            defined.update(node.outputs)
        if not defined.issuperset(values_in(self.outputs)):
            raise AssertionError("an output of the graph is not defined")

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def show(arguments: Any, typed: bool = False) -> str:
            def name(leaf: Any) -> Any:
                if not isinstance(leaf, Value):
                    return leaf
                return names.setdefault(leaf, f"%{len(names)}") + (f": {leaf.type}" if typed else "")

            return str(map_arguments(name, arguments))[1:-1].replace("'", "")

        lines = [f"graph({show(self.inputs, typed=True)})"]
        for node in self.nodes:
            arguments = ", ".join(filter(None, [show(list(node.args)), show(node.kwargs)]))
            lines.append(f"  {show(list(node.outputs), typed=True)} = {node.op}({arguments})")
        return "\n".join([*lines, f"  return {show(self.outputs)}"])
