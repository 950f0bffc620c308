"""Tells the user of operators that run in torch."""

import functools
import warnings
from collections.abc import Iterable

from ort_strategy.diagnostics.statistics import Export, Fallback
from ort_strategy.errors import ORTWarning, UnsupportedError
from ort_strategy.options import Options

_LISTED = 5


def record_fallbacks(fallbacks: Iterable[Fallback], options: Options, export: Export) -> None:
    """Add to the export's record, with one warning for the export, or with an error under `strict`."""
    new = [fallback for fallback in dict.fromkeys(fallbacks) if fallback not in export.fallbacks]
    unwanted = [fallback for fallback in new if not fallback.deliberate]
    if unwanted and options.strict:
        raise UnsupportedError(f"strict is set, and this cannot run on ONNX Runtime:\n{_listing(unwanted)}")
    has_warned = any(not fallback.deliberate for fallback in export.fallbacks)
    export.fallbacks += new
    if unwanted and not has_warned:
        message = f"These run in torch, which is right but may be slower:\n{_listing(unwanted)}"
        warnings.warn(f"{message}\nort_strategy.report() has the full list.", ORTWarning, stacklevel=2)


def record_device_without_provider(why: str, options: Options, export: Export) -> None:
    """Every graph of the process is in the same case, so this warns once."""
    if options.strict:
        raise UnsupportedError(f"strict is set, and {why}")
    export.fallbacks.append(Fallback("the whole graph", why, export.region))
    _warn_once(f"Training goes on in torch, because {why}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, ORTWarning, stacklevel=1)


def _listing(fallbacks: list[Fallback]) -> str:
    first_of_each: dict[str, Fallback] = {}
    for fallback in fallbacks:
        first_of_each.setdefault(fallback.op, fallback)
    lines = [f"  {each.op}: {each.reason} ({each.source})" for each in [*first_of_each.values()][:_LISTED]]
    return "\n".join(lines + [f"  and {len(first_of_each) - _LISTED} more"] * (len(first_of_each) > _LISTED))
