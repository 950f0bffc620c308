"""The package's own cross-entropy operators, over rows of float32 logits.

Each takes the keywords `ignore_index` and `label_smoothing`. `scales` is the gradient of each row's loss. A row's
two normalisers are its largest logit, and the logarithm of the sum of its powers once that is taken away.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ort_strategy.torch_compat.operators import register_fake

RULE = "*, int ignore_index, float label_smoothing"
GRADIENT_ARGUMENTS = "Tensor scales, Tensor logits, Tensor labels, Tensor normalisers"

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(f"cross_entropy(Tensor logits, Tensor labels, {RULE}) -> (Tensor losses, Tensor normalisers)")
_library.define(f"cross_entropy_gradient({GRADIENT_ARGUMENTS}, {RULE}) -> Tensor")
# With the product that makes the logits. Only a back end that has a kernel for it writes this.
_library.define(
    "projected_cross_entropy(Tensor features, Tensor weight, Tensor? bias, Tensor labels, Tensor? scales, "
    f"bool[3] wanted, {RULE}) -> (Tensor losses, Tensor?, Tensor?, Tensor?)"
)

CROSS_ENTROPY = torch.ops.ort_strategy.cross_entropy.default
CROSS_ENTROPY_GRADIENT = torch.ops.ort_strategy.cross_entropy_gradient.default
PROJECTED_CROSS_ENTROPY = torch.ops.ort_strategy.projected_cross_entropy.default


def _loss_in_torch(logits: Tensor, labels: Tensor, **rule: Any) -> tuple[Tensor, Tensor]:
    largest = logits.amax(1, keepdim=True)
    normalisers = torch.cat([largest, (logits - largest).logsumexp(1, keepdim=True)], 1)
    return F.cross_entropy(logits, labels, reduction="none", **rule), normalisers


def _gradient_in_torch(
    scales: Tensor, logits: Tensor, labels: Tensor, normalisers: Tensor, *, ignore_index: int, label_smoothing: float
) -> Tensor:
    counts = (labels != ignore_index).unsqueeze(1)
    slopes = logits.softmax(1).sub_(label_smoothing / logits.shape[1])
    slopes.scatter_add_(1, labels.unsqueeze(1) * counts, slopes.new_full(counts.shape, label_smoothing - 1))
    return slopes.mul_(scales.unsqueeze(1)).masked_fill_(~counts, 0)


_library.impl(CROSS_ENTROPY, _loss_in_torch, "CompositeExplicitAutograd")
_library.impl(CROSS_ENTROPY_GRADIENT, _gradient_in_torch, "CompositeExplicitAutograd")


@register_fake(CROSS_ENTROPY, _library)
def _traced_loss(logits: Tensor, labels: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0]), logits.new_empty(logits.shape[0], 2)


@register_fake(CROSS_ENTROPY_GRADIENT, _library)
def _traced_gradient(scales: Tensor, logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return logits.new_empty(logits.shape)
