"""Dynamo's state while it converts a frame."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch._dynamo import utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.user_defined import UserDefinedTupleVariable
from torch._guards import Source

from ort_strategy.torch_compat.names import first_of, patch_if_present


def source_value(output: OutputGraph, source: Source) -> Any:
    """The object that `source` names in the frame."""
    if hasattr(output, "resolve_source_value"):  # 2.13 and later.
        return output.resolve_source_value(source)
    frame = output.root_tx
    cache: Any = {}
    return source.get_value({"L": frame.f_locals, "G": frame.f_globals}, {}, cache)


def tuple_items(variable: UserDefinedTupleVariable) -> VariableTracker | None:
    """The plain tuple inside an instance of a subclass."""
    return first_of(variable, "_base_vt", "_tuple_vt")  # From 2.12, and before.


def functions_allowed_in_config() -> contextlib.AbstractContextManager[Any]:
    """Before 2.12, Dynamo fails to write its settings to a log if `ignore_logging_functions` holds any."""

    def forgiving(as_json: Callable[[], str | None]) -> Callable[[], str | None]:
        def as_json_or_none() -> str | None:
            try:
                return as_json()
            except TypeError:
                return None

        return as_json_or_none

    return patch_if_present(utils, "_get_dynamo_config_for_logging", forgiving)
