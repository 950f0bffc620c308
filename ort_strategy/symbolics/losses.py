"""The negative log-likelihood loss and its gradient."""

import torch

from ort_strategy.ir import Size
from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.indexing import from_zero
from ort_strategy.symbolics.registry import built_in
from ort_strategy.symbolics.tensor import Tensor

aten = torch.ops.aten

NO_REDUCTION, MEAN, SUM = range(3)


def _labels_and_weights(
    g: Builder, scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: Size
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `scores`, as columns: a label that is safe to look up, whether it counts, and its weight."""
    target = target.to(torch.int64).reshape([*scores.shape[:-1], 1])
    counts = ~target.eq(ignore_index)
    labels = g.where(counts, from_zero(g, target, scores.shape[-1]), 0)
    if weight is None:
        return labels, counts, counts.to(scores.dtype)
    return labels, counts, g.where(counts, g.op("Gather", weight, labels, shape=labels.shape), 0)


@built_in(aten.nll_loss_forward.default)
def nll_loss(
    g: Builder, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Size
) -> tuple[Tensor, Tensor]:
    labels, counts, weights = _labels_and_weights(g, scores, target, weight, ignore_index)
    losses = g.where(counts, -g.op("GatherElements", scores, labels, axis=-1, shape=labels.shape) * weights, 0)
    if reduction == NO_REDUCTION:
        return losses, g.scalar(0, scores.dtype) if scores.rank > 1 else weights
    return losses.sum() / weights.sum() if reduction == MEAN else losses.sum(), weights.sum()


@built_in(aten.nll_loss_backward.default)
def nll_loss_backward(
    g: Builder,
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Size,
    total_weight: Tensor,
) -> Tensor:
    labels, counts, weights = _labels_and_weights(g, scores, target, weight, ignore_index)
    grad = grad.reshape(labels.shape) if reduction == NO_REDUCTION else grad
    slopes = g.where(counts, -weights * (grad / total_weight if reduction == MEAN else grad), 0)
    return g.op("ScatterElements", g.full(scores.shape, 0, grad.dtype), labels, slopes, axis=-1, shape=scores.shape)
