"""Cross-entropy in primitives, which fuse into one kernel each way that reads the logits as they are stored."""

import torch

from ort_strategy.backends.cuda.symbolics import cuda
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT

aten = torch.ops.aten


@cuda(CROSS_ENTROPY)
def cross_entropy(
    g: Builder, logits: Tensor, labels: Tensor, *, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    labels = _column(labels, logits)
    counts, classes = _counts(labels, ignore_index), _classes(g, logits)
    # Looking each label up has torch refuse one that is out of range.
    (counted,) = g.torch_kernel(aten.mul.Tensor, labels, counts, results=[(labels.dtype, labels.shape)])
    (checked,) = g.torch_kernel(
        aten.gather.default, classes.unsqueeze(-1), 0, counted, results=[(classes.dtype, labels.shape)]
    )
    largest = logits.max(-1)
    chosen = g.where(classes.eq(checked), logits, 0).sum(-1)
    log_total = (logits - largest).exp().sum(-1).log()
    losses = log_total - (chosen - largest)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (log_total - (logits - largest).mean(-1))
    return g.where(counts, losses, 0), g.concat([largest, log_total], -1)


@cuda(CROSS_ENTROPY_GRADIENT)
def cross_entropy_gradient(
    g: Builder,
    scales: Tensor,
    logits: Tensor,
    labels: Tensor,
    normalisers: Tensor,
    *,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    labels, scales, normalisers = _column(labels, logits), _column(scales, logits), _column(normalisers, logits, 2)
    is_label = _classes(g, logits).eq(labels.to(logits.dtype))
    probabilities = (logits - normalisers.narrow(-1, 0, 1) - normalisers.narrow(-1, 1, 1)).exp()
    slopes = g.where(is_label, probabilities - (1 - label_smoothing), probabilities)
    if label_smoothing:
        slopes = slopes - g.scalar(label_smoothing, logits.dtype) / logits.shape[-1]
    return g.where(_counts(labels, ignore_index), slopes * scales, 0)


def _column(x: Tensor, logits: Tensor, width: int = 1) -> Tensor:
    """Tracing may name the number of labels by other symbols than that of rows, which would split the kernel."""
    return x.reshape([logits.shape[0], width])


def _counts(labels: Tensor, ignore_index: int) -> Tensor:
    return ~labels.to(torch.float32).eq(ignore_index)


def _classes(g: Builder, logits: Tensor) -> Tensor:
    """Their numbers in float32, which is all that a kernel computes with."""
    count, like = logits.shape[-1], {"dtype": logits.dtype, "device": logits.type.device}
    return g.torch_kernel(aten.arange.default, count, results=[(logits.dtype, [count])], **like)[0]
