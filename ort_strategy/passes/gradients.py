"""Traces an operator with the gradient that the user registered for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ort_strategy.ir.graph import leaves, map_arguments
from ort_strategy.ops.registrations import user_gradients, user_symbolics

Function = Callable[..., Any]


def with_gradient(
    op: Any, rule: Function, override: Function | None, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """`override` is what would have been traced in place of the operator without `rule`."""
    original = functools.partial(override, original) if override else original
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return original(*args, **kwargs)

    class Overridden(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Any:
            ctx.save_for_backward(*inputs)
            return original(*args, **kwargs)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            saved = iter(ctx.saved_tensors)
            positional, keywords = map_arguments(lambda x: next(saved) if isinstance(x, Tensor) else x, (args, kwargs))
            gradients = tuple(leaves([rule(grads if len(grads) > 1 else grads[0], *positional, **keywords)]))
            if len(gradients) != len(tensors):
                raise TypeError(
                    f"the gradient registered for {op} gave {len(gradients)} results for {len(tensors)} tensors"
                )
            return gradients

    return Overridden.apply(*tensors)


def may_have_custom_backward(module: fx.GraphModule) -> bool:
    """Of Dynamo's graph: whether a Function, a hook or a registration may give more than forward's derivative."""
    nodes = [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]
    calls = [node.target for node in nodes if node.op in ("call_function", "call_method")]
    return bool(user_gradients() or user_symbolics()) or not all(map(_has_stock_backward, calls))


def _has_stock_backward(target: Any) -> bool:
    name, home = getattr(target, "__name__", str(target)), getattr(target, "__module__", None) or ""
    if "hook" in name or "apply" in name or home.startswith("torch._dynamo._trace_wrapped"):
        return False
    return isinstance(target, str) or home.partition(".")[0] in ("torch", "_operator", "builtins", "math")
