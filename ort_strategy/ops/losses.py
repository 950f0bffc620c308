"""Losses that must refuse what torch refuses, or that are too common to decompose, and their gradients."""

from typing import Any

import torch

from ort_strategy.ir import Size
from ort_strategy.ops.arithmetic import promoting
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.checks import failing_if, from_zero
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten

NO_REDUCTION, MEAN, SUM = range(3)


def _labels_and_weights(
    g: Builder, scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: Size
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `scores`, as columns: a label that is safe to look up, whether it counts, and its weight."""
    target = target.to(torch.int64).reshape([*scores.shape[:-1], 1])
    counts = ~target.eq(ignore_index)
    labels = from_zero(g, g.where(counts, target, 0), scores.shape[-1])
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


_CLASSES_LAST = (0, 2, 3, 1)


@built_in(aten.nll_loss2d_forward.default)
def nll_loss2d(g: Builder, scores: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return nll_loss(g, scores.permute(_CLASSES_LAST), *rest)


@built_in(aten.nll_loss2d_backward.default)
def nll_loss2d_backward(g: Builder, grad: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    return nll_loss_backward(g, grad, scores.permute(_CLASSES_LAST), *rest).unpermute(_CLASSES_LAST)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == MEAN else losses.sum() if reduction == SUM else losses


@promoting(aten.mse_loss.default, operands=2)
def mse_loss(g: Builder, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced((x - target) * (x - target), reduction)


@promoting(aten.mse_loss_backward.default, operands=3)
def mse_loss_backward(g: Builder, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 * grad / x.count() if reduction == MEAN else 2 * grad)


@built_in(aten.binary_cross_entropy.default)
def binary_cross_entropy(g: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    target = target.reshape(x.shape)
    losses = (target - 1) * (-x).log1p().maximum(-100) - target * x.log().maximum(-100)
    are_probabilities = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    return failing_if(g, ~are_probabilities, _reduced(losses if weight is None else losses * weight, reduction))
