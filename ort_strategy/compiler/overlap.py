"""A pure graph makes its changes in place at its end, so no other input may look at the same memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ort_strategy.diagnostics.statistics import Export, Fallback


def unless_overlapping(
    function: Callable[..., Any],
    in_torch: Callable[..., Any],
    watched: Sequence[int],
    changed: Sequence[int],
    export: Export,
) -> Callable[..., Any]:
    """`function`, but for the calls in which one of the `watched` arguments does."""
    fallback = Fallback("some calls", "an input that changes in place overlaps another", export.region, deliberate=True)

    def run(*arguments: Any) -> Any:
        if _have_storages_apart([arguments[position] for position in watched]) or not _overlap(
            arguments, changed, watched
        ):
            return function(*arguments)
        if fallback not in export.fallbacks:
            export.fallbacks.append(fallback)
        return in_torch(*arguments)

    return run if len(watched) > 1 else function


def _have_storages_apart(tensors: Sequence[Tensor]) -> bool:
    """Two storages can lie in one NumPy array."""
    storages = sorted((each.data_ptr(), each.nbytes()) for each in map(Tensor.untyped_storage, tensors))
    return all(start + size <= following for (start, size), (following, _) in itertools.pairwise(storages))


def _overlap(arguments: Sequence[Any], changed: Sequence[int], watched: Sequence[int]) -> bool:
    spans = sorted((*_span(arguments[position]), position in changed) for position in watched)
    end_of_any = end_of_changed = 0
    for start, end, is_changed in spans:
        if start < min(end, end_of_any if is_changed else end_of_changed):
            return True
        end_of_any, end_of_changed = max(end_of_any, end), max(end_of_changed, end * is_changed)
    return False


def _span(x: Tensor) -> tuple[int, int]:
    """The addresses that it starts and ends at."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * (x.numel() > 0)
