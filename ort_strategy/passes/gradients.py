"""Traces an operator with the gradient that the user registered for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_strategy.ir.graph import leaves, map_arguments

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
