"""Faults of tracing that later releases of torch have mended."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.variables import TupleVariable

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import Patch, around, optional
from ort_strategy.torch_compat.private import IS_BEFORE_2_13
from ort_strategy.torch_compat.sources import MISSING


@optional
def functions_allowed_in_config() -> Patch:
    """Before 2.12, Dynamo fails to write its settings to a log if `ignore_logging_functions` holds any."""
    from torch._dynamo.utils import _get_dynamo_config_for_logging

    def as_json_or_none() -> str | None:
        try:
            return _get_dynamo_config_for_logging()
        except TypeError:
            return None

    return patch("torch._dynamo.utils._get_dynamo_config_for_logging", as_json_or_none)


def _before_2_13(make_patch: Callable[[], Patch]) -> Callable[[], Patch]:
    return make_patch if IS_BEFORE_2_13 else contextlib.nullcontext


@_before_2_13
@optional
@contextlib.contextmanager
def exceptions_keep_their_arguments() -> Iterator[None]:
    """`args` is a list, and that of a `KeyError` has a message of Dynamo's in place of the key."""
    from torch._dynamo.exc import raise_observed_exception
    from torch._dynamo.variables import ConstDictVariable
    from torch._dynamo.variables.misc import ExceptionVariable

    def look_up(original: Callable[..., Any], table: Any, tx: Any, key: Any) -> Any:
        return original(table, tx, key) if key in table else raise_observed_exception(KeyError, tx, args=[key])

    def get(original: Callable[..., Any], error: Any, tx: Any, name: str) -> Any:
        return TupleVariable(list(error.args)) if name == "args" else original(error, tx, name)

    with (
        around(ConstDictVariable, "getitem_const_raise_exception_if_absent", look_up),
        around(ExceptionVariable, "var_getattr", get),
    ):
        yield


@_before_2_13
@optional
def numbers_on_classes_guarded() -> Patch:
    """Dynamo would take `type(x).count` for a constant."""
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable, VariableTracker

    def get(original: Callable[..., Any], variable: Any, tx: Any, name: str) -> Any:
        value = inspect.getattr_static(variable.value, name, MISSING)
        if variable.source and not name.startswith("__") and ConstantVariable.is_literal(value):
            return VariableTracker.build(tx, value, AttrSource(variable.source, name))
        return original(variable, tx, name)

    return around(UserDefinedClassVariable, "var_getattr", get)


@_before_2_13
@optional
def truth_comes_from_the_type() -> Patch:
    """To decide `if x`, Dynamo would accept what `x.__getattr__` answers for a special method."""
    from torch._dynamo.variables import UserDefinedObjectVariable

    def get(original: Callable[..., Any], variable: Any, tx: Any, name: str) -> Any:
        found = original(variable, tx, name)
        if name in ("__bool__", "__len__") and not hasattr(type(variable.value), name):
            break_graph(f"An object answers for {name}, which its type lacks")
        return found

    return around(UserDefinedObjectVariable, "var_getattr", get)
