"""The graphs that Dynamo keeps on code objects."""

import time
import types
from collections.abc import Container, Iterable

from ort_strategy.torch_compat.graph_cache import discard, graphs_in
from ort_strategy.torch_compat.private import CacheEntry


def cached_graphs(
    code: types.CodeType, backend: object, conversions: Container[object] | None = None
) -> list[CacheEntry]:
    """The live graphs of `code`, or those that `conversions` made. The most recently used comes first."""
    return [entry for entry in graphs_in(code, backend) if conversions is None or entry.compile_id in conversions]


def wait_for_graph(code: types.CodeType, backend: object, conversion: object) -> None:
    """The exporting thread files its graph just after it gives up Dynamo's lock. A discarded one never comes."""
    deadline = time.monotonic() + 1
    while not cached_graphs(code, backend, [conversion]) and time.monotonic() < deadline:
        time.sleep(0.001)


def discard_graphs(
    codes: Iterable[types.CodeType], backend: object, conversions: Container[object] | None = None
) -> None:
    discard([entry for code in codes for entry in cached_graphs(code, backend, conversions)])
