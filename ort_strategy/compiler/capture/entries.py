"""The frames at which a capture starts, and the graphs that Dynamo keeps on code objects."""

import time
import types
from collections.abc import Callable, Container, Iterable
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import always_optimize_code_objects
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import CacheEntry
from torch._dynamo.utils import CleanupManager

from ort_strategy.torch_compat.graph_cache import Bucket, graphs_in


def _call_module(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return self._call_impl(*args, **kwargs)


def _call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def new_entry(target: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls targets like this one. It has a code object, and so a list of graphs, of its own."""
    template = _call_module if isinstance(target, nn.Module) else _call_function
    entry = types.FunctionType(template.__code__.replace(), template.__globals__)
    always_optimize_code_objects[entry.__code__] = True
    return entry


def is_entry(code: types.CodeType) -> bool:
    return code.co_filename == __file__ and code.co_name in (_call_module.__name__, _call_function.__name__)


def cached_graphs(
    code: types.CodeType, bucket: Bucket, conversions: Container[object] | None = None
) -> list[CacheEntry]:
    """The live graphs of `code`, or those that `conversions` made. The most recently used comes first."""
    return [
        entry
        for entry in graphs_in(code, bucket)
        if not isinstance(entry.guard_manager, DeletedGuardManagerWrapper)
        and (conversions is None or entry.compile_id in conversions)
    ]


def wait_for_graph(code: types.CodeType, bucket: Bucket, conversion: object) -> None:
    """The exporting thread files its graph just after it gives up Dynamo's lock. A discarded one never comes."""
    deadline = time.monotonic() + 1
    while not cached_graphs(code, bucket, [conversion]) and time.monotonic() < deadline:
        time.sleep(0.001)


def discard_graphs(
    codes: Iterable[types.CodeType], bucket: Bucket, conversions: Container[object] | None = None
) -> None:
    for code in codes:
        for entry in cached_graphs(code, bucket, conversions):
            # The compiled graph sits in the function's globals until the rewritten code dies, which it may never do.
            CleanupManager.instance._remove_id(id(entry.code))
            assert entry.guard_manager.extra_state is not None
            entry.guard_manager.extra_state.invalidate(entry, DeletedGuardManagerWrapper("discarded"))
