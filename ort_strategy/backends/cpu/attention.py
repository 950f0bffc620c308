"""Scaled dot-product attention as one kernel each way, which keeps nothing of the size of the scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_strategy.aot.conversion import result_order
from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ops import Builder
from ort_strategy.ops import Tensor as Lowered
from ort_strategy.ops.backend import Backend, can_fuse
from ort_strategy.ops.fused_attention import ATTENTION, ATTENTION_GRADIENT
from ort_strategy.ops.random import SEED
from ort_strategy.options import Options


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], *tensors: Tensor | None) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*tensors)
        return ATTENTION(*tensors, **settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ATTENTION_GRADIENT(grad.transpose(1, 2), *ctx.saved_tensors, **ctx.settings)
        return None, *(gradient.transpose(1, 2) for gradient in gradients), None, None


def attention(
    options: Options,
    backend: Backend,
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    def in_torch() -> Tensor:
        return original(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)

    trains_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    if not can_fuse(backend, query) or trains_mask or (dropout and options.torch_rng):
        return in_torch()
    if not _has_plain_shapes(query, key, value):
        return in_torch()

    operands = [query, key, value, mask]
    if query.dim() == 3:
        operands = [x.unsqueeze(1) if x is not None and x.dim() == 3 else x for x in operands]
    settings = {
        "scale": int(query.shape[-1]) ** -0.5 if scale is None else float(scale),
        "dropout": float(dropout),
        "causal": causal,
    }
    result = _Attention.apply(settings, *operands, SEED() if dropout else None)
    result = result.squeeze(2) if query.dim() == 3 else result.transpose(1, 2)
    # The caller may rely on eager's strides. Inside a session this copies nothing.
    order = result_order(in_torch)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _has_plain_shapes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether there is a batch and at most a dimension of heads, and nothing is broadcast but shared key heads."""
    if query.dim() not in (3, 4) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    if any(x.numel() == 0 for x in (query, key, value)) or key.shape[0] != query.shape[0]:
        return False
    return query.dim() == 3 or query.shape[1] % key.shape[1] == 0


def _kernel(g: Builder, name: str, *arguments: Lowered | None, **settings: Any) -> tuple[Lowered, ...]:
    *views, seed = arguments
    inputs = [part for view in views for part in (g.strided(view) if view is not None else (None, None))]
    return g.native(name, *inputs, seed, results=[(result.dtype, result.shape) for result in g.results], **settings)


@native(ATTENTION)
def attention_kernel(g: Builder, *arguments: Lowered | None, **settings: Any) -> tuple[Lowered, ...]:
    return _kernel(g, "Attention", *arguments, **settings)


@native(ATTENTION_GRADIENT)
def gradient_kernel(g: Builder, *arguments: Lowered | None, **settings: Any) -> tuple[Lowered, ...]:
    return _kernel(g, "AttentionGradient", *arguments, **settings)
