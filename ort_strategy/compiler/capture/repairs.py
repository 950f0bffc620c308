"""Faults and limits of Dynamo, mended while it converts one of our frames."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.exc import ObservedException
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting
from torch._dynamo.variables.user_defined import UserDefinedTupleVariable

from ort_strategy.torch_compat.dynamo import tuple_items
from ort_strategy.torch_compat.side_effects import DEFERS_CHECKS, checks_deferred


@contextlib.contextmanager
def tuples_keep_their_items() -> Iterator[None]:
    """Dynamo builds a subclass of tuple again from the iterator that it was made from, which tracing has used up.

    `PackedSequence._replace` would give an empty tuple.
    """
    original = UserDefinedTupleVariable.__init__

    def remember_items(self: UserDefinedTupleVariable, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.init_args and (items := tuple_items(self)) is not None and type(self) is UserDefinedTupleVariable:
            self.init_args = [items]

    UserDefinedTupleVariable.__init__ = remember_items  # type: ignore[method-assign]
    try:
        yield
    finally:
        UserDefinedTupleVariable.__init__ = original  # type: ignore[method-assign]


def checkpoints_may_lend_attributes() -> contextlib.AbstractContextManager[Any]:
    """A checkpointed function may set an outer attribute if it puts it back, but Dynamo allows that only for constants.

    transformers lends each attention layer its kernels this way. So any other value is announced as a constant that
    nobody has, and Dynamo checks as usual that the attribute is back in the end.
    """
    if not DEFERS_CHECKS:
        return checks_deferred()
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
