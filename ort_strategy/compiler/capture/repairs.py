"""Faults of Dynamo that give wrong results, mended while it converts one of our frames."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo.variables.user_defined import UserDefinedTupleVariable


@contextlib.contextmanager
def tuples_keep_their_items() -> Iterator[None]:
    """Dynamo builds a subclass of tuple again from the iterator that it was made from, which tracing has used up.

    `PackedSequence._replace` would give an empty tuple.
    """
    original = UserDefinedTupleVariable.__init__

    def remember_items(self: UserDefinedTupleVariable, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.init_args and self._base_vt is not None and type(self) is UserDefinedTupleVariable:
            self.init_args = [self._base_vt]

    UserDefinedTupleVariable.__init__ = remember_items  # type: ignore[method-assign]
    try:
        yield
    finally:
        UserDefinedTupleVariable.__init__ = original  # type: ignore[method-assign]
