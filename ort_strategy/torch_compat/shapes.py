"""Symbolic sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._guards import TracingContext
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ort_strategy.torch_compat.names import first_of

SYMBOLIC_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool

# 2.13 and later: has the next graph take these sizes of a tensor as symbols.
_propagate = first_of(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")

# Before 2.13: the same, with the mark of `maybe_mark_dynamic`.
mark_symbolic: Callable[[torch.Tensor, set[int]], None] = _propagate or first_of(
    runtime_wrappers, "maybe_mark_dynamic_helper", default=lambda tensor, dims: None
)

SYMBOLIC_MARK = "_dynamo_propagated_dynamic_indices" if _propagate else "_dynamo_weak_dynamic_indices"
"""The attribute that `mark_symbolic` sets. Unlike that of `mark_dynamic`, it has no guard."""


def replacements_version(shapes: ShapeEnv) -> int | None:
    """Changes when a symbol is replaced by an expression. `None` if that cannot be told."""
    counters = vars(shapes)
    # The first is in 2.12 and later. The second also counts other changes.
    return counters.get("_replacements_version_counter", counters.get("_version_counter"))


def size_hint(size: Any) -> int:
    """The size in the traced call. Any length serves for one that depends on data."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return size.node.hint
    hints = size.node.shape_env.backed_var_to_val
    return int(size.node.expr.xreplace({symbol: hints.get(symbol, 2) for symbol in size.node.expr.free_symbols}))


def traced_sizes() -> dict[Any, Any]:
    """The value of each symbol in the call that Dynamo is tracing, if it is."""
    context = TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    return {symbol: int(x) for symbol, x in shapes.backed_var_to_val.items() if x.is_Integer} if shapes else {}


def expression_of(size: Any) -> Any:
    """A number that may be symbolic, as something that compares without adding a guard."""
    return size.node.expr if isinstance(size, SYMBOLIC_NUMBERS) else size


def layout_expressions(x: torch.Tensor) -> tuple[Any, ...]:
    return tuple(map(expression_of, x.shape)), tuple(map(expression_of, x.stride())), expression_of(x.storage_offset())


def forget_finished_traces() -> None:
    """Some methods remember their last few hundred calls, and with them the traces that those belonged to."""
    FakeTensorMode.cache.clear()  # It has an entry for each operator and shape that was ever traced.
    for member in vars(ShapeEnv).values():
        if hasattr(member, "cache_clear"):
            member.cache_clear()
