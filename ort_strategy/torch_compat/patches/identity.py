"""Guards for objects whose identity counts: they are compared, used as keys, or reached by two names."""

import contextlib
import enum
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import builder
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.lists import SizeVariable

from ort_strategy.torch_compat.dynamo import break_graph, is_found_from_frame, known, source_value
from ort_strategy.torch_compat.guard_facts import has_identity
from ort_strategy.torch_compat.guards import identity_counts
from ort_strategy.torch_compat.names import Patch, around, optional
from ort_strategy.torch_compat.private import IS_BEFORE_2_13, InstructionTranslator

_GUARDED_BY_DYNAMO = Tensor, type, enum.Enum
_KEY = "torch._dynamo.variables.hashable:HashableTracker"
_PROTOCOL = "torch._dynamo.variables.object_protocol"
_COMPARISONS = {"is": operator.is_, "is not": operator.is_not, "==": operator.eq, "!=": operator.ne}


@contextlib.contextmanager
def compared_objects_marked() -> Iterator[None]:
    def compare(sign: str, original: Callable[..., Any], tx: Any, operands: Any, keywords: Any) -> Any:
        result = original(tx, operands, keywords)
        _mark_compared(_COMPARISONS[sign], *operands)
        return result

    def call(original: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = original(builtin, tx, args, kwargs)
        if builtin.fn in _COMPARISONS.values():
            _mark_compared(builtin.fn, *args)
        elif builtin.fn is hash:
            _mark_key(*args)
        return result

    # The instructions have handlers that were bound before any patch.
    handlers = symbolic_convert.compare_op_handlers
    with (
        patch.dict(handlers, {sign: functools.partial(compare, sign, handlers[sign]) for sign in _COMPARISONS}),
        around(variables.BuiltinVariable, "call_function", call),
    ):
        yield


def implicit_comparisons_marked() -> Patch:
    """Those of `object.__eq__` and of searches such as `in`, which need not pass through an operator."""

    def call_method(original: Callable[..., Any], left: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = original(left, tx, name, args, kwargs)
        if name == "__eq__":
            _mark_compared(operator.eq, left, *args)
        return result

    if IS_BEFORE_2_13:
        return around(variables.UserDefinedObjectVariable, "call_method", call_method)
    return around(pkgutil.resolve_name(_PROTOCOL), "vt_identity_compare", _mark_after)


@optional
def items_of_dictionaries_marked() -> Patch:
    """Some releases have a shortcut for `in` on those."""
    return around(variables.UserDefinedObjectVariable, "is_python_equal", _mark_after)


def keys_marked() -> Patch:
    def make_key(original: Callable[..., None], key: Any, *args: Any, **kwargs: Any) -> None:
        original(key, *args, **kwargs)
        _mark_key(key.vt)

    nested = getattr(variables.ConstDictVariable, "_HashableTracker", None)  # Before 2.13.
    return around(nested or pkgutil.resolve_name(_KEY), "__init__", make_key)


def aliases_between_scopes_guarded() -> Patch:
    """Dynamo reads such an object by its first name alone. It guards the second only if both are local, or global."""

    def make_guard(original: Callable[..., Any], second: Any, first: Any) -> Any:
        guard = original(second, first)
        if guard is None and first != second and is_found_from_frame(first) and is_found_from_frame(second):
            return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=first)
        return guard

    return around(builder, "make_dupe_guard", make_guard)


def _mark_after(compare: Callable[..., Any], left: Any, right: Any) -> Any:
    result = compare(left, right)
    _mark_compared(operator.eq, left, right)
    return result


def _mark_key(key: Any) -> None:
    if issubclass(type(key := known(key)), variables.TupleVariable):
        for item in key.items:
            _mark_key(item)
    elif issubclass(type(key), variables.UserMethodVariable):
        break_graph("A bound method is used as a key")
    elif issubclass(type(key), variables.UserDefinedObjectVariable):
        _mark(key)


def _mark_compared(comparison: Callable[..., Any], left: Any, right: Any) -> None:
    left, right = known(left), known(right)

    def are(kind: type) -> bool:
        return issubclass(type(left), kind) and issubclass(type(right), kind)

    if left is right:
        return
    asks_identity = comparison in (operator.is_, operator.is_not)
    are_outer_tuples = are(variables.TupleVariable) and left.source and right.source
    # Dynamo forgets where partials and sizes come from. And the interpreter may merge equal tuples.
    if are(FunctoolsPartialVariable) or (asks_identity and (are(SizeVariable) or are_outer_tuples)):
        break_graph(f"Two {left.python_type().__name__} objects are compared by identity")
    if are(variables.UserMethodVariable):  # Some releases disregard what they are bound to.
        break_graph("Two bound methods are compared")
    if asks_identity or are(variables.UserDefinedObjectVariable):
        _mark(left, right)
    elif are(variables.BaseListVariable):
        for items in zip(left.items, right.items, strict=False):
            _mark_compared(comparison, *items)


def _mark(*objects: Any) -> None:
    """Unless they could never be one."""
    if all(is_found_from_frame(x.source) for x in objects):
        values = [source_value(InstructionTranslator.current_tx().output, x.source) for x in objects]
        kinds = set(map(type, values))
        if len(kinds) == 1 and has_identity(values[0]) and not issubclass(kinds.pop(), _GUARDED_BY_DYNAMO):
            install_guard(*(x.source.make_guard(identity_counts) for x in objects))
