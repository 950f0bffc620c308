"""Rough sizes for decisions that trade memory. A plan serves every batch, so they ignore the one that came first."""

import contextlib
import functools
import math

from ort_strategy.ir.graph import Value
from ort_strategy.ir.types import Size

_USUAL_SIZE = 128


def usual_bytes(value: Value) -> int:
    return usual_elements(value) * value.type.dtype.itemsize


def usual_elements(value: Value) -> int:
    return math.prod(map(usual, value.type.shape))


@functools.lru_cache(maxsize=1024)
def usual(size: Size) -> int:
    if isinstance(size, int):
        return max(size, 1)
    with contextlib.suppress(ZeroDivisionError, TypeError):
        return max(int(size.subs(dict.fromkeys(size.free_symbols, _USUAL_SIZE))), 1)
    return _USUAL_SIZE
