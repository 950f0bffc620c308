"""Dynamo's attempts at a frame. At what it cannot follow, it gives up, or starts again to end the graph there."""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch._dynamo.guards import CheckFunctionManager

from ort_strategy.torch_compat.names import Patch, around
from ort_strategy.torch_compat.private import InstructionTranslator, OutputGraph, exc

UNTRACEABLE = exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError
"""What Dynamo raises for code that it cannot follow, as against a fault of its own."""


def after_tracing(code: CodeType, finish: Callable[[], None]) -> Patch:
    """`finish` may still change the guards."""

    def end_graph(original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(output, *args, **kwargs)
        if output.root_tx.f_code is code:
            finish()
        return result

    return around(OutputGraph, "compile_subgraph", end_graph)


@contextlib.contextmanager
def watching_attempts(code: CodeType, on_end: Callable[[OutputGraph, Exception | None], None]) -> Iterator[None]:
    """`on_end` is told of each that has its guards built, and of each that stops, with the cause."""

    def run(original: Callable[..., None], tx: Any) -> None:
        try:
            original(tx)
        except (exc.SpeculationRestartAnalysis, *UNTRACEABLE) as stop:
            if tx.f_code is code:
                on_end(tx.output, stop)
            raise

    def build(
        original: Callable[..., None], manager: Any, guarded: CodeType, output: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(manager, guarded, output, *args, **kwargs)
        if guarded is code:
            on_end(output, None)

    with around(InstructionTranslator, "run", run), around(CheckFunctionManager, "__init__", build):
        yield


def is_users_error(stop: BaseException | None) -> bool:
    """Whether the traced code has raised. Its cause, such as a missing module, may have no guard."""
    is_such = isinstance(stop, exc.ObservedException | ImportError | NameError)
    return stop is not None and (is_such or is_users_error(stop.__cause__ or stop.__context__))
