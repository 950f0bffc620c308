"""Faults of Dynamo, mended while it converts one of our frames."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.variables.user_defined import UserDefinedTupleVariable

from ort_strategy.torch_compat.names import Patch, first_of, optional


@contextlib.contextmanager
def tuples_keep_their_items() -> Iterator[None]:
    """Dynamo builds a subclass of tuple again from the iterator that it was made from, which tracing has used up.

    `PackedSequence._replace` would give an empty tuple.
    """
    original = UserDefinedTupleVariable.__init__

    def remember_items(self: UserDefinedTupleVariable, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        items = first_of(self, "_base_vt", "_tuple_vt")  # From 2.12, and before.
        if self.init_args and items is not None and type(self) is UserDefinedTupleVariable:
            self.init_args = [items]

    with patch.object(UserDefinedTupleVariable, "__init__", remember_items):
        yield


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
