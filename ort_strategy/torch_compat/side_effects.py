"""Attributes that a checkpointed function sets and puts back."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch._dynamo.exc import ObservedException
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker, higher_order_ops
from torch._dynamo.variables.base import AttributeMutationExisting, is_side_effect_safe

from ort_strategy.torch_compat.names import patch_if_present

DEFERS_CHECKS = hasattr(SideEffects, "defer_side_effect_checks")
"""2.13 and later: whether Dynamo waits for the end of the function to see if an attribute is back."""


def checks_deferred() -> contextlib.AbstractContextManager[Any]:
    """The same for earlier releases, for any value that takes the place of a constant."""
    return patch_if_present(higher_order_ops, "trace_hop_function_with_auto_output_flattening", _deferring)


def _deferring(trace: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    def trace_and_check(function: VariableTracker, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
        store = SideEffects.store_attr
        originals: dict[tuple[VariableTracker, str], VariableTracker] = {}

        def lend(effects: SideEffects, item: VariableTracker, name: str, value: VariableTracker) -> None:
            if (item, name) not in originals:
                if (original := _outer_constant(tx, item, name)) is None:
                    return store(effects, item, name, value)
                originals[item, name] = original
            with patch.object(effects, "check_allowed_side_effect", lambda _: True):
                store(effects, item, name, value)

        with patch.object(SideEffects, "store_attr", lend):
            result = trace(function, tx, *args, **kwargs)
        effects = tx.output.side_effects
        for (item, name), original in originals.items():
            if not _is_same_constant(effects.load_attr(item, name, deleted_ok=True), original):
                effects.check_allowed_side_effect(item)
        return result

    return trace_and_check


def _outer_constant(tx: Any, item: VariableTracker, name: str) -> VariableTracker | None:
    """The attribute's value, if that is a constant, and `item` is older than the function that is being traced."""
    kind = item.mutation_type
    is_outer = isinstance(kind, AttributeMutationExisting) and not is_side_effect_safe(kind)
    if is_outer and isinstance(item, UserDefinedObjectVariable):
        with contextlib.suppress(NotImplementedError, ObservedException):  # A new attribute has no value to go back to.
            if (value := item.var_getattr(tx.output.current_tx, name)).is_python_constant():
                return value
    return None


def _is_same_constant(value: VariableTracker, original: VariableTracker) -> bool:
    return value.is_python_constant() and value.as_python_constant() == original.as_python_constant()
