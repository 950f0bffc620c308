"""Selects the scope in which Dynamo looks for graphs and files them.

Dynamo has one such setting for all threads. A call that just put back what it had found would take the scope away from
a call that began later in another thread, and that one would then leave it set for good.
"""

import threading
from dataclasses import dataclass

from ort_strategy.torch_compat.graph_cache import CacheScope, select_scope


@dataclass(eq=False, slots=True)
class Selection:
    displaced: CacheScope


_selections: list[Selection] = []
_lock = threading.Lock()


def select(scope: CacheScope) -> Selection:
    with _lock:
        _selections.append(selection := Selection(select_scope(scope)))
    return selection


def undo(selection: Selection) -> None:
    """Selections may be undone in any order. The latest of the others stays in force."""
    with _lock:
        position = _selections.index(selection)
        del _selections[position]
        if position < len(_selections):
            _selections[position].displaced = selection.displaced
        else:
            select_scope(selection.displaced)
