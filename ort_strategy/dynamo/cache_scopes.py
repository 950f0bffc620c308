"""Selects the scope in which Dynamo looks for graphs and files them, while any thread is in one of our calls."""

import threading

from ort_strategy.torch_compat.graph_cache import OUR_SCOPE, select_scope


class _Scope:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._displaced: int | None = None

    def enter(self) -> None:
        with self._lock:
            displaced = select_scope(OUR_SCOPE)
            if not self._calls:
                self._displaced = displaced
            self._calls += 1

    def leave(self) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                select_scope(self._displaced)


SCOPE = _Scope()
