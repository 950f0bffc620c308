"""Graph breaks and failed conversions, held until it is known whether the call itself was at fault.

Dynamo cannot tell a `raise` on bad input from code that it cannot trace, and would remember either for good. One bad
batch would then leave a model in torch for the rest of the run.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple


class PendingBreak(NamedTuple):
    record: Callable[[], None]
    undo: Callable[[], None]


class PendingBreaks:
    """Those of each thread's current call."""

    def __init__(self) -> None:
        self._pending: dict[int, list[PendingBreak]] = {}

    def add(self, *, record: Callable[[], None], undo: Callable[[], None]) -> None:
        self._pending.setdefault(threading.get_ident(), []).append(PendingBreak(record, undo))

    def confirm(self) -> None:
        """The call succeeded, so its code is what Dynamo could not follow."""
        if self._pending:
            for pending in self._pending.pop(threading.get_ident(), ()):
                pending.record()

    def forget(self) -> None:
        """The call raised. The next one starts afresh."""
        for pending in self._pending.pop(threading.get_ident(), ()):
            pending.undo()
