"""CPython keeps its frames in chunks of 16 KiB, and unmaps each as soon as it is empty.

A tracer is hundreds of frames deep, and crosses the end of a chunk some fifty thousand times in one export.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# A chunk's size is the next power of two that fits its first frame. So as much again is left for those that follow.
_SLOTS = 2**16


def in_one_chunk(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Gives `function` room for some thousands of frames. Only the pages that they use cost memory."""

    def with_large_frame(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return function(*args, **kwargs)

    with_large_frame.__code__ = with_large_frame.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(with_large_frame)
