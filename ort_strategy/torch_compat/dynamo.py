"""Dynamo's view of frames and functions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NoReturn, TypeVar

from torch import fx
from torch._dynamo.source import GlobalSource, LocalSource
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker

from ort_strategy.torch_compat.private import (
    FrameAction,
    FrameExecStrategy,
    OutputGraph,
    Source,
    exc,
    set_code_exec_strategy,
)

F = TypeVar("F", bound=Callable[..., Any])


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """What they read from the rest of their graph, in the order of first use."""
    own = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))


def source_value(output: OutputGraph, source: Source) -> Any:
    """The object that `source` names in the frame."""
    if hasattr(output, "resolve_source_value"):  # 2.13 and later.
        return output.resolve_source_value(source)
    frame = output.root_tx
    cache: Any = {}
    return source.get_value({"L": frame.f_locals, "G": frame.f_globals}, {}, cache)


def is_found_from_frame(source: Any) -> bool:
    """Whether it starts at one of the frame's locals or globals. Some sources are only placeholders."""
    while hasattr(source, "base"):
        source = source.base
    return isinstance(source, LocalSource | GlobalSource)


@contextlib.contextmanager
def disabled(functions: Iterable[FunctionType], reason: str) -> Iterator[None]:
    """Within this block, they have the mark of `torch.compiler.disable`."""
    marks = {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": reason}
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
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = f"{function.__qualname__} is bookkeeping"  # type: ignore[attr-defined]
    keep_untraced(function)


def keep_untraced(function: F) -> F:
    """Keep the frame hook off `function` and all that it calls."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def is_installed(file: str) -> bool:
    """Whether it is a library's, and not the user's own."""
    return "-packages" in file


def break_graph(reason: str) -> NoReturn:
    """While tracing."""
    exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def known(variable: Any) -> Any:
    """What a lazy variable stands for, if Dynamo has looked. Looking would add guards."""
    return variable.unwrap() if issubclass(type(variable), LazyVariableTracker) else variable


def is_literal(variable: Any) -> bool:
    """Whether it is a constant of one of Python's own types. From 2.16 each has a subclass, as have users' types."""
    return type(variable).__module__ == ConstantVariable.__module__ and issubclass(type(variable), ConstantVariable)
