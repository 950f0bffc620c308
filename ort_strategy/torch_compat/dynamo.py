"""Dynamo's view of frames and functions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

from torch import fx
from torch._dynamo.source import GlobalSource, LocalSource
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker

from ort_strategy.torch_compat.names import Patch
from ort_strategy.torch_compat.private import (
    FrameAction,
    FrameExecStrategy,
    OutputGraph,
    Source,
    exc,
    get_metrics_context,
    pgo,
    set_code_exec_strategy,
    skip_code,
)
from ort_strategy.torch_compat.sources import MISSING, Values

F = TypeVar("F", bound=Callable[..., Any])


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """What they read from the rest of their graph, in the order of first use."""
    own = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))


def source_value(output: OutputGraph, source: Source) -> Any:
    """The object that `source` names in the frame, or None."""
    value = Values(output.root_tx.f_locals, output.root_tx.f_globals)[source]
    return None if value is MISSING else value


def is_found_from_frame(source: Any) -> bool:
    """Whether it starts at one of the frame's locals or globals. Some sources are only placeholders."""
    while hasattr(source, "base"):
        source = source.base
    return isinstance(source, LocalSource | GlobalSource)


@contextlib.contextmanager
def disabled(functions: Iterable[FunctionType], reason: str) -> Iterator[None]:
    """Within this block, they have the mark of `torch.compiler.disable`."""
    marks = _marks_of_disable(reason)
    unmarked = [function for function in functions if not marks.keys() & vars(function).keys()]
    for function in unmarked:
        vars(function).update(marks)
    try:
        yield
    finally:
        for function in unmarked:
            for name in marks:
                delattr(function, name)


def keep_in_python(function: FunctionType) -> None:
    """End the graph where `function` is called, and trace nothing under it.

    This is `torch.compiler.disable` without the wrapper, so the function's owner need not be patched.
    """
    vars(function).update(_marks_of_disable(f"{function.__qualname__} is bookkeeping"))
    untraced_with_callees(function)


def _marks_of_disable(reason: str) -> dict[str, Any]:
    return {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": reason}


def untraced_with_callees(function: F) -> F:
    """Keep the frame hook off `function` and all that it calls."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def remembering_sizes_in(record: Any) -> Patch:
    """In place of the record of sizes and numbers that Dynamo keeps for the whole process."""
    return patch.object(pgo, "_CODE_STATE", record)


def recompile_reason() -> str | None:
    """While tracing: the guard that failed, if the frame had a graph."""
    return get_metrics_context()._metrics.get("recompile_reason")


def break_graph(reason: str, cause: Exception | None = None) -> NoReturn:
    """While tracing. A break whose `cause` is an error of the traced code stays out of the disk cache."""
    causes: dict[str, Any] = {"from_exc": cause} if cause else {}
    exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[], **causes)


def known(variable: Any) -> Any:
    """What a lazy variable stands for, if Dynamo has looked. Looking would add guards."""
    return variable.unwrap() if issubclass(type(variable), LazyVariableTracker) else variable


def is_literal(variable: Any) -> bool:
    """Whether it is a constant of one of Python's own types. From 2.16 each has a subclass, as have users' types."""
    return type(variable).__module__ == ConstantVariable.__module__ and issubclass(type(variable), ConstantVariable)


def untraced(function: F) -> F:
    """Keep the frame hook off `function`'s own frame. Dynamo still inlines it into a caller that it traces."""
    skip_code(function.__code__)
    return function
