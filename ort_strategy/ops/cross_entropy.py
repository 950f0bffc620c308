"""The package's own cross-entropy operators, over rows of float32 logits.

Each takes the keywords `ignore_index` and `label_smoothing`. `scales` is the gradient of each row's loss. A row's
two normalisers are its largest logit, and the logarithm of the sum of its powers once that is taken away.
"""

from typing import Any

import torch

RULE = "*, int ignore_index, float label_smoothing"
GRADIENT_ARGUMENTS = "Tensor scales, Tensor logits, Tensor labels, Tensor normalisers"

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(f"cross_entropy(Tensor logits, Tensor labels, {RULE}) -> (Tensor losses, Tensor normalisers)")
_library.define(f"cross_entropy_gradient({GRADIENT_ARGUMENTS}, {RULE}) -> Tensor")

CROSS_ENTROPY = torch.ops.ort_strategy.cross_entropy.default
CROSS_ENTROPY_GRADIENT = torch.ops.ort_strategy.cross_entropy_gradient.default


@torch.library.register_fake(CROSS_ENTROPY, lib=_library)
def _traced_loss(logits: torch.Tensor, labels: torch.Tensor, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.new_empty(logits.shape[0]), logits.new_empty(logits.shape[0], 2)


@torch.library.register_fake(CROSS_ENTROPY_GRADIENT, lib=_library)
def _traced_gradient(scales: torch.Tensor, logits: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return logits.new_empty(logits.shape)
