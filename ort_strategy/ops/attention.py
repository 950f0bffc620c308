"""torch's blockwise attention for the CPU, written out in full for where the native kernel does not apply."""

import math

import torch

from ort_strategy.ops.builder import Builder
from ort_strategy.ops.creation import iota
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, repeated for the query heads that share them."""
    batch, heads, *rest = x.shape
    return x.unsqueeze(2).expand([batch, heads, query.shape[1] // heads, *rest]).reshape([*query.shape[:2], *rest])


def _for_shared_heads(grad: Tensor, x: Tensor) -> Tensor:
    batch, heads, *rest = x.shape
    return grad.reshape([batch, heads, grad.shape[1] // heads, *rest]).sum(2)


def _scaled(g: Builder, x: Tensor, query: Tensor, scale: float | None) -> Tensor:
    return x / g.scalar(query.shape[-1], x.dtype).sqrt() if scale is None else x * scale


def _scores(g: Builder, query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = _scaled(g, query @ _for_each_head(key, query).transpose(), query, scale)
    if causal:
        scores = g.where(iota(g, key.shape[-2]) <= iota(g, query.shape[-2]).unsqueeze(-1), scores, -math.inf)
    return scores if mask is None else scores + mask.to(scores.dtype)


@built_in(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    g: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(g, query, key, is_causal, attn_mask, scale)
    # A fully masked row gives zeros.
    is_masked = scores.max(-1).eq(-math.inf)
    largest = g.where(is_masked, 0, scores.max(-1))
    powers = (scores - largest).exp()
    total = g.where(is_masked, 1, powers.sum(-1))
    return (powers / total) @ _for_each_head(value, query), largest + total.log()


@built_in(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    g: Builder,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = (_scores(g, query, key, is_causal, attn_mask, scale) - logsumexp.unsqueeze(-1)).exp()
    grad_weights = grad @ _for_each_head(value, query).transpose()
    grad_scores = _scaled(g, weights * (grad_weights - (grad * out).sum(-1)), query, scale)
    return (
        grad_scores @ _for_each_head(key, query),
        _for_shared_heads(grad_scores.transpose() @ query, key),
        _for_shared_heads(weights.transpose() @ grad, value),
    )
