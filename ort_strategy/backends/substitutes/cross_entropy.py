"""Cross-entropy as one kernel each way, which keeps no log-probabilities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_strategy.ops.backend import Backend, can_fuse
from ort_strategy.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT
from ort_strategy.ops.losses import MEAN, NO_REDUCTION
from ort_strategy.options import Options

_MOST_CLASSES = 2**24  # A kernel may number them in float32.


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, rule: dict[str, Any]) -> Tensor:
        losses, normalisers = CROSS_ENTROPY(logits, labels, **rule)
        ctx.rule = rule
        ctx.save_for_backward(logits, labels, normalisers)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return CROSS_ENTROPY_GRADIENT(grad, *ctx.saved_tensors, **ctx.rule), None, None


def cross_entropy(
    options: Options,
    backend: Backend,
    original: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    is_plain = labels.dtype == torch.int64 and logits.dim() >= 2 and logits.numel() > 0 and 0 <= label_smoothing <= 1
    is_plain = is_plain and logits.shape[1] <= _MOST_CLASSES
    has_plain_weight = weight is None or (
        weight.dtype == logits.dtype and not (weight.requires_grad or label_smoothing)
    )
    if not (can_fuse(backend, logits) and is_plain and has_plain_weight):
        return original(logits, labels, weight, reduction, ignore_index, label_smoothing)

    rows = logits if logits.dim() == 2 else logits.movedim(1, -1).flatten(0, -2)
    flat = labels.flatten()
    rule = {"ignore_index": int(ignore_index), "label_smoothing": float(label_smoothing)}
    losses = _RowLosses.apply(rows.float(), flat, rule)
    shares = counts = flat != ignore_index
    if weight is not None:
        shares = torch.where(counts, weight.float().gather(0, flat * counts), 0)
        losses = losses * shares
    # Autocast on CUDA has no rule for the whole operator, and widens only its last step.
    dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype
    if reduction == NO_REDUCTION:
        return losses.view(labels.shape).to(dtype)
    return (losses.sum() / shares.sum(dtype=torch.float32) if reduction == MEAN else losses.sum()).to(dtype)
