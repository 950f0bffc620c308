"""Operators inside `try`, whose errors an `except` would catch. A graph raises them outside that block."""

import itertools
from collections.abc import Callable
from typing import Any

from torch._dynamo.output_graph import SubgraphTracer

from ort_strategy.source_files import is_installed
from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import Patch, around

_NAMING = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_ATTR", "BUILD_TUPLE"}


def handled_operators_stay_in_python() -> Patch:
    """For a frame that cannot be run again in Python when its graph fails, as a whole call can.

    Libraries are passed over: theirs are around whole models, and for errors of Python's own.
    """

    def create_proxy(original: Callable[..., Any], tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        tx = tracer.output_graph.current_tx if kind.startswith("call_") else None
        while tx is not None and not tracer.output_graph.should_exit:
            if not is_installed(tx.f_code.co_filename) and _is_in_try(tx):
                break_graph("An operator is inside try and except, in code that has another graph break")
            tx = tx.parent
        return original(tracer, kind, *args, **kwargs)

    return around(SubgraphTracer, "create_proxy", create_proxy)


def _is_in_try(tx: Any) -> bool:
    """`with` and `finally` have handlers too. Only that of an `except` starts by matching the error, or dropping it."""
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        first, *rest = tx.instructions[tx.indexof[entry.target] :]
        following = next(itertools.dropwhile(lambda each: each.opname in _NAMING, rest))
        if first.opname == "PUSH_EXC_INFO" and following.opname in ("CHECK_EXC_MATCH", "POP_TOP"):
            return True
        entry = entry.target.exn_tab_entry
    return False
