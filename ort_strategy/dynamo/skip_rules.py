"""Keeping a framework's bookkeeping out of graphs."""

import contextlib
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

from ort_strategy.torch_compat.private import FrameAction, FrameExecStrategy, set_code_exec_strategy, trace_rules

# A metric is many small operators around branches on its data. Traced, it would become a handful of tiny graphs.
_LIBRARIES = ("torchmetrics",)


def reconsider(function: FunctionType) -> None:
    """Have `function`'s frames offered for capture again, if Dynamo has marked its code to be skipped for good."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


def is_bookkeeping(code: CodeType) -> bool:
    """Whether `code` belongs to a library that always runs in Python."""
    return code.co_filename.startswith(_folders())


@contextlib.contextmanager
def bookkeeping_hidden_from_dynamo() -> Iterator[None]:
    """While a frame is converted, end the graph at each call into such a library."""
    skipped = trace_rules.SKIP_DIRS_RE
    trace_rules.SKIP_DIRS_RE = re.compile("|".join([skipped.pattern, *map(re.escape, _folders())]))
    try:
        yield
    finally:
        trace_rules.SKIP_DIRS_RE = skipped


def _folders() -> tuple[str, ...]:
    return tuple(f"{folder}/" for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ()))
