"""What tracing assumes of symbolic sizes and numbers. That becomes guards, so a cached graph must repeat it."""

from collections.abc import Iterable
from typing import Any, NoReturn

import sympy

from ort_strategy.errors import Uncacheable
from ort_strategy.torch_compat.private import (
    ShapeEnv,
    TensorifyScalarRestartAnalysis,
    TensorifyState,
    TracingContext,
    int_oo,
)

FloatsAreConstants = TensorifyScalarRestartAnalysis
"""Raised by tracing for Dynamo to start again, with the floats of `constant_floats` no longer inputs."""

_UNBOUNDED = (int_oo, -int_oo, sympy.oo, -sympy.oo)


class Assumptions:
    """The facts about symbols in the conversion that Dynamo has under way."""

    def __init__(self) -> None:
        context = TracingContext.try_get()
        if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
            raise Uncacheable("Dynamo is not tracing it")
        self._shapes: ShapeEnv = context.fake_mode.shape_env

    def facts(self) -> list[sympy.Basic]:
        """What is assumed so far of the symbols that have a value, in the order in which it can be checked."""
        shapes = self._shapes
        facts = [guard.expr for guard in shapes.guards]
        for symbol in shapes.backed_var_to_val:
            if symbol in shapes.replacements:
                facts.append(sympy.Eq(symbol, shapes.replacements[symbol]))
            if bounds := shapes.var_to_range.get(symbol):
                facts += [symbol >= bounds.lower] if bounds.lower not in _UNBOUNDED else []
                facts += [symbol <= bounds.upper] if bounds.upper not in _UNBOUNDED else []
        return list(dict.fromkeys(facts))

    def describe(self) -> Any:
        """All that tracing may rely on without adding a guard."""
        shapes = self._shapes
        asserted = [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
        ranges = {(symbol, str(bounds)) for symbol, bounds in shapes.var_to_range.items()}
        return set(self.facts()), set(asserted), ranges, repr(shapes.settings), constant_floats()

    def hold(self, facts: Iterable[sympy.Basic]) -> bool:
        """Whether `facts` are true of the call that is being traced."""
        return all(fact.xreplace(self._shapes.backed_var_to_val) is sympy.true for fact in facts)

    def adopt(self, facts: Iterable[sympy.Basic]) -> None:
        for fact in facts:
            self._shapes.evaluate_expr(self._shapes.replace(fact))


def constant_floats() -> frozenset[str]:
    return frozenset(TensorifyState.force_specializations)


def restart_with_constant(floats: Iterable[str]) -> NoReturn:
    for name in floats:
        TensorifyState.specialize(name)
    raise FloatsAreConstants
