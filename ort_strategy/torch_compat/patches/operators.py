"""Operators that are traced wrongly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._decomp import decompositions
from torch._higher_order_ops.effects import _EffectType, _get_effect, _register_effectful_op

from ort_strategy.torch_compat.names import Patch, around
from ort_strategy.torch_compat.operators import has_tag, may_raise
from ort_strategy.torch_compat.private import IS_BEFORE_2_13

aten = torch.ops.aten


@contextlib.contextmanager
def linalg_errors_kept() -> Iterator[None]:
    """Before 2.13, tracing drops the check that raises for a singular matrix, because it has no result."""
    with contextlib.ExitStack() as stack:
        if _get_effect(aten._linalg_check_errors.default) is None:
            stack.callback(_register_effectful_op(aten._linalg_check_errors.default, _EffectType.ORDERED).destroy)
        yield


def draws_and_checks_kept() -> Patch:
    """Tracing drops what has no reader. Later random numbers would then differ, and errors go unraised."""

    def is_impure(original: Callable[..., bool], node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        is_forward = node.meta.get("partitioner_tag") != "is_backward"
        matters = has_tag(node.target, torch.Tag.nondeterministic_seeded) or may_raise(node.target)
        return (is_forward and matters) or original(node, *args, **kwargs)

    return around(fx.Node, "is_impure", is_impure)


def _checked_one_hot(original: Callable[..., torch.Tensor], classes: torch.Tensor, count: int) -> torch.Tensor:
    aten._assert_async.msg((classes < 0).any().logical_not(), "Class values must be non-negative.")
    if count != -1:
        aten._assert_async.msg((classes >= count).any().logical_not(), "Class values must be smaller than num_classes.")
    return original(classes, count)


def _unique_of_unknown_length(_: object, x: torch.Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    return aten._unique2(x, sorted, return_inverse)[:2]


MENDED_OPERATORS: dict[Any, Callable[..., Any]] = {}
"""Overrides for tracing."""
if not hasattr(decompositions, "one_hot"):  # Before 2.12, a class that is out of range would give a row of zeros.
    MENDED_OPERATORS[aten.one_hot.default] = _checked_one_hot
if IS_BEFORE_2_13:  # Tracing would run it on zeros, and take the length for 1. The gradient of `index_fill` calls it.
    MENDED_OPERATORS[aten._unique.default] = _unique_of_unknown_length


def mend_logsumexp_dtype(graph: fx.Graph) -> None:
    """Before 2.13, tracing says that attention keeps float32 statistics for float64 inputs too."""

    def widen(node: fx.Node) -> None:
        node.meta["val"] = node.meta["val"].double()
        for user in node.users:
            if user.target in (aten.detach.default, aten.alias.default):
                widen(user)

    for node in graph.find_nodes(op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default):
        output, logsumexp = node.meta["val"]
        if output.dtype is torch.float64 and logsumexp.dtype is not torch.float64:
            node.meta["val"] = output, logsumexp.double()
            for result in node.users:
                if result.args[1] == 1:
                    widen(result)
