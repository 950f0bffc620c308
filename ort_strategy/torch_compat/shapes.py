"""Symbolic sizes."""

from collections.abc import Callable

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ort_strategy.torch_compat.names import first_of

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
