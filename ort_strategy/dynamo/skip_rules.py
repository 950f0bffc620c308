"""Keeping a framework's bookkeeping out of graphs."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

from ort_strategy.torch_compat.dynamo import disabled
from ort_strategy.torch_compat.private import FrameAction, FrameExecStrategy, set_code_exec_strategy, trace_rules

# A metric is many small operators around branches on its data. Traced, it would become a handful of tiny graphs.
_LIBRARIES = ("torchmetrics",)

_functions: dict[CodeType, FunctionType] = {}


def count_as_bookkeeping(function: FunctionType) -> None:
    """This holds for the package's own capture, and not for anyone's `torch.compile`."""
    _functions[function.__code__] = function


def reconsider(function: FunctionType) -> None:
    """Have `function`'s frames offered for capture again, if Dynamo has marked its code to be skipped for good."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


def is_bookkeeping(code: CodeType) -> bool:
    """Whether `code` belongs to a library that always runs in Python."""
    return code in _functions or code.co_filename.startswith(_folders())


@contextlib.contextmanager
def bookkeeping_hidden_from_dynamo() -> Iterator[None]:
    """While a frame is converted, end the graph at each call into such a library."""
    skipped = trace_rules.SKIP_DIRS_RE
    trace_rules.SKIP_DIRS_RE = re.compile("|".join([skipped.pattern, *map(re.escape, _folders())]))
    try:
        with disabled(_functions.values(), "it is bookkeeping"):
            yield
    finally:
        trace_rules.SKIP_DIRS_RE = skipped


def _folders() -> tuple[str, ...]:
    return tuple(folder + os.sep for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ()))
