"""Keeping one model's graphs apart from all others on a code object.

A lookup passes over the graphs of other backends, and each model has a backend of its own. From 2.13 Dynamo also has
numbered scopes, by what it calls an `isolate_recompiles_id`, each with its own verdicts on which code to skip. All
threads share the setting, so all our models share one scope.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from torch._C._dynamo import eval_frame as frame_hook
from torch._dynamo import eval_frame
from torch._dynamo.guards import CheckFunctionManager, DeletedGuardManagerWrapper
from torch._dynamo.types import CacheEntry
from torch._dynamo.utils import CleanupManager

from ort_strategy.torch_compat.names import first_of
from ort_strategy.torch_compat.private import cache_entry_list

# 2.13 and later: the counter that numbers scopes.
_numbers = first_of(eval_frame, "_next_isolate_recompiles_id")
# 2.13 and later: selects a scope for all threads, and returns the one that was selected.
_select = first_of(frame_hook, "set_eval_frame_isolate_recompiles_id")
# 2.13 and later: the graphs of a code object in one scope.
_graphs_in = first_of(frame_hook, "_get_cache_entries_for_region")
# Before 2.16, a guard manager leads to its cache instead.
_invalidate = first_of(frame_hook, "_invalidate_cache_entry")

HAS_SCOPES = None not in (_numbers, _select, _graphs_in)
"""Without them, a verdict that a code object is never to be converted also holds for `torch.compile`."""

OUR_SCOPE = next(_numbers) if HAS_SCOPES else None

select_scope: Callable[[int | None], int | None] = _select if HAS_SCOPES else lambda scope: None


def graphs_in(code: CodeType, backend: object) -> list[CacheEntry]:
    """The live ones. The most recently used comes first."""
    entries = _graphs_in(code, OUR_SCOPE) if HAS_SCOPES else cache_entry_list(code)
    return [x for x in entries if x.backend is backend and not isinstance(x.guard_manager, DeletedGuardManagerWrapper)]


def discard(entries: Sequence[CacheEntry]) -> None:
    managers = [entry.guard_manager for entry in entries]
    for entry in entries:
        if isinstance(entry.guard_manager, DeletedGuardManagerWrapper):  # An earlier one held what it was tied to.
            continue
        # The compiled graph sits in the function's globals until the rewritten code dies, which it may never do.
        CleanupManager.instance._remove_id(id(entry.code))
        guards: Any = entry.guard_manager
        deleted = DeletedGuardManagerWrapper("discarded")
        if _invalidate:
            _invalidate(guards, deleted)
        else:
            guards.extra_state.invalidate(entry, deleted)
    _stop_watching(managers)


def _stop_watching(discarded: Sequence[object]) -> None:
    """Dynamo waits for the death of each object that a guard names, such as a class, and holds the guards till then."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        callback = (finalizer.peek() or (None, None))[1]
        owner = getattr(callback.func, "__self__", None) if type(callback) is functools.partial else None
        guards = getattr(owner, "guard_manager", None) if type(owner) is CheckFunctionManager else None
        if isinstance(guards, DeletedGuardManagerWrapper) or guards in discarded:
            finalizer.detach()
