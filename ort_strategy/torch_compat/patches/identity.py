"""Python that asks whether two objects are one. Dynamo has a guard for yes, and none for no."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import install_guard

from ort_strategy.torch_compat.dynamo import is_found_from_frame, known
from ort_strategy.torch_compat.guards import distinct_objects
from ort_strategy.torch_compat.names import around

_CONTAINERS = variables.BaseListVariable, variables.ConstDictVariable, variables.SetVariable
_COMPARISONS = {"is": operator.is_, "is not": operator.is_not, "==": operator.eq, "!=": operator.ne}


@contextlib.contextmanager
def distinct_objects_guarded() -> Iterator[None]:
    def compare(sign: str, original: Callable[..., Any], tx: Any, operands: Any, keywords: Any) -> Any:
        result = original(tx, operands, keywords)
        _guard_apart(_COMPARISONS[sign], *operands)
        return result

    def call(original: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = original(builtin, tx, args, kwargs)
        if builtin.fn in _COMPARISONS.values():
            _guard_apart(builtin.fn, *args)
        return result

    # The instructions have handlers that were bound before any patch. `in` and its like call the operators.
    handlers = symbolic_convert.compare_op_handlers
    with (
        patch.dict(handlers, {sign: functools.partial(compare, sign, handlers[sign]) for sign in _COMPARISONS}),
        around(variables.BuiltinVariable, "call_function", call),
    ):
        yield


def _guard_apart(comparison: Callable[..., Any], left: Any, right: Any) -> None:
    left, right = known(left), known(right)

    def are(*kinds: type) -> bool:
        return left is not right and all(issubclass(type(x), kinds) for x in (left, right))

    asks_identity = comparison in (operator.is_, operator.is_not)
    if are(variables.BaseListVariable) and not asks_identity:
        for items in zip(left.items, right.items, strict=False):
            _guard_apart(comparison, *items)
    elif are(variables.UserDefinedObjectVariable) or (are(*_CONTAINERS) and asks_identity):
        are_outer = is_found_from_frame(left.source) and is_found_from_frame(right.source)
        if are_outer and left.python_type() is right.python_type():
            # From either side, so that a copy of a block has the guard if either object is its own.
            for one, other in ((left, right), (right, left)):
                install_guard(one.source.make_guard(functools.partial(distinct_objects, source_b=other.source)))
