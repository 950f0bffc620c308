"""Keeping one model's graphs apart from all others on a code object.

From 2.13 Dynamo files them in numbered scopes, by what it calls an `isolate_recompiles_id`.
Before, a code object has one list, and a lookup passes over the graphs of other backends. Each model has a backend
of its own, so that serves as its scope.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

from torch._C._dynamo import eval_frame as frame_hook
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import eval_frame
from torch._dynamo.types import CacheEntry

from ort_strategy.torch_compat.names import first_of

CacheScope = Any
"""A number, or the backend where Dynamo has no scopes."""

# 2.13 and later: the counter that numbers scopes.
_numbers = first_of(eval_frame, "_next_isolate_recompiles_id")
# 2.13 and later: selects a scope for all threads, and returns the one that was selected.
_select = first_of(frame_hook, "set_eval_frame_isolate_recompiles_id")
# 2.13 and later: the graphs of a code object in one scope.
_graphs_in = first_of(frame_hook, "_get_cache_entries_for_region")

HAS_SCOPES = None not in (_numbers, _select, _graphs_in)
"""Without them, a verdict that a code object is never to be converted holds for every model and `torch.compile`."""

select_scope: Callable[[CacheScope], CacheScope] = _select if HAS_SCOPES else lambda scope: None


def new_scope(backend: object) -> CacheScope:
    return next(_numbers) if HAS_SCOPES else backend


def graphs_in(code: CodeType, scope: CacheScope) -> list[CacheEntry]:
    """The most recently used comes first."""
    if HAS_SCOPES:
        return _graphs_in(code, scope)
    return [entry for entry in _debug_get_cache_entry_list(code) if entry.backend is scope]
