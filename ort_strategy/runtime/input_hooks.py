"""Keeps the hooks of a graph's inputs from being called when no gradient comes."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ort_strategy.torch_compat.autograd import nodes_from

OUR_HOOK = -1  # torch numbers hooks from zero.


class InputHooks:
    """Autograd calls hooks with None where eager's backward would not have come at all."""

    def __init__(self, arguments: Sequence[Any], activations: Iterable[int]) -> None:
        # Hooks outlive their tensor, and may be added after the call.
        self._tables = {i: hook_table(arguments[i]) for i in activations if arguments[i].grad_fn is not None}

    def shield(self, ctx: Any, gradients: Sequence[torch.Tensor | None]) -> None:
        """Those of the arguments that get no gradient, and of the leaves that they come from.

        `gradients` are for the last arguments of the Function whose context is `ctx`.
        """
        positions = range(len(gradients) - len(ctx.needs_input_grad), len(gradients))
        wanted = list(itertools.compress(positions, ctx.needs_input_grad))
        if missing := {i for i in wanted if i >= 0 and gradients[i] is None}:
            nodes = dict(zip(wanted, (node for node, _ in ctx.next_functions if node is not None), strict=True))
            _shield([table for i, table in self._tables.items() if i in missing], [nodes[i] for i in missing])


def hook_table(x: Any) -> dict[Any, Any]:
    """The one that the first `register_hook` makes."""
    if x._backward_hooks is None:
        x._backward_hooks = OrderedDict()
        x.grad_fn._register_hook_dict(x)
    return x._backward_hooks


def _shield(tables: Iterable[dict[Any, Any]], nodes: Iterable[Any]) -> None:
    accumulators = [node for node in nodes_from(nodes) if hasattr(node, "variable")]
    for hooks in (*tables, *(node.variable._backward_hooks or {} for node in accumulators)):
        for key, hook in hooks.items():
            if key != OUR_HOOK and not isinstance(hook, _Shielded):
                hooks[key] = _Shielded(_unless_none, hook)
    for node in accumulators:
        if later := node.variable._post_accumulate_grad_hooks:
            _skip_if_nothing_arrives(node, later)


def _skip_if_nothing_arrives(accumulator: Any, hooks: dict[int, Any]) -> None:
    """These hooks are not shown the gradient, so they are taken out for the accumulator's next run."""
    withheld: dict[int, Any] = {}

    def withhold(gradients: Sequence[torch.Tensor | None]) -> None:
        if gradients[0] is None:
            withheld.update(hooks)
            hooks.clear()

    def restore(*_: Any) -> None:
        hooks.update(withheld)
        for handle in handles:
            handle.remove()

    handles = accumulator.register_prehook(withhold), accumulator.register_hook(restore)


class _Shielded(functools.partial[Any]):
    pass


def _unless_none(hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)
