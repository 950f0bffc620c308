"""Gives symbolic sizes their values for one call."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy

from ort_strategy.ir.graph import Value, leaves

Number: TypeAlias = bool | int | float
Bindings: TypeAlias = dict[sympy.Symbol, Number]


@dataclass(frozen=True)
class Reading:
    """A symbol's value is one of a list of objects, or the size of one in dimension `dim`."""

    symbol: sympy.Symbol
    position: int
    dim: int | None

    def take(self, objects: Sequence[Any]) -> Number:
        return objects[self.position] if self.dim is None else objects[self.position].size(self.dim)


def readings(descriptions: Sequence[Any]) -> dict[sympy.Symbol, Reading]:
    """Every symbol that can be read off objects described by a graph's inputs or a node's outputs."""
    found: dict[sympy.Symbol, Reading] = {}
    for position, item in enumerate(descriptions):
        for dim, size in enumerate(item.type.shape) if isinstance(item, Value) else [(None, item)]:
            if isinstance(size, sympy.Symbol) and (dim is None or size not in found):
                found[size] = Reading(size, position, dim)
    return found


def symbols_in(arguments: Iterable[Any]) -> tuple[sympy.Symbol, ...]:
    expressions = (leaf for leaf in leaves(list(arguments)) if isinstance(leaf, sympy.Basic))
    return tuple(dict.fromkeys(symbol for expression in expressions for symbol in _symbols(expression)))


def evaluate(leaf: Any, bindings: Bindings) -> Any:
    """The value of `leaf` if it is a sympy expression, and otherwise `leaf` itself."""
    if not isinstance(leaf, sympy.Basic):
        return leaf
    if leaf.is_Symbol:
        return bindings[leaf]
    return _evaluate(leaf, *[bindings[symbol] for symbol in _symbols(leaf)])


@functools.lru_cache(maxsize=4096)
def _symbols(expression: sympy.Basic) -> tuple[sympy.Symbol, ...]:
    return tuple(sorted(expression.free_symbols, key=str))


@functools.lru_cache(maxsize=16384, typed=True)
def _evaluate(expression: sympy.Basic, *values: Number) -> Number:
    result = expression.xreplace(dict(zip(_symbols(expression), map(sympy.sympify, values), strict=True)))
    if result.is_Boolean:
        return bool(result)
    return int(result) if result.is_Integer else float(result)
