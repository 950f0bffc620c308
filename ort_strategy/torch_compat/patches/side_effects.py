"""Attributes that a checkpointed function sets and puts back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.exc import ObservedException
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker, higher_order_ops
from torch._dynamo.variables.base import AttributeMutationExisting, is_side_effect_safe

from ort_strategy.torch_compat.names import Patch, optional


@optional
def checkpoints_may_lend_attributes() -> Patch:
    """A checkpointed function may set an outer attribute if it puts it back, but Dynamo allows that only for constants.

    transformers lends each attention layer its kernels this way. So any other value is announced as a constant that
    nobody has, and Dynamo checks as usual that the attribute is back in the end.
    """
    if not hasattr(SideEffects, "defer_side_effect_checks"):  # Before 2.13, it does not wait for the end at all.
        name = "trace_hop_function_with_auto_output_flattening"
        return patch.object(higher_order_ops, name, _deferring(getattr(higher_order_ops, name)))
    store, defer_checks = SideEffects.store_attr, SideEffects.defer_side_effect_checks

    @contextlib.contextmanager
    def defer_all_checks(checked: SideEffects) -> Iterator[None]:
        def lend(effects: SideEffects, item: Any, name: str, value: VariableTracker, *more: Any, **named: Any) -> None:
            is_outer = isinstance(item.mutation_type, AttributeMutationExisting)
            if effects is not checked or not is_outer or value.is_python_constant():
                return store(effects, item, name, value, *more, **named)
            try:
                store(effects, item, name, ConstantVariable.create(f"<lent {name}>"), *more, **named)
            except ObservedException:  # The attribute is new, so it has no value to go back to.
                store(effects, item, name, value, *more, **named)
            effects.store_attr_mutations[item][name] = value

        with defer_checks(checked), patch.object(SideEffects, "store_attr", lend):
            yield

    return patch.object(SideEffects, "defer_side_effect_checks", defer_all_checks)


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
