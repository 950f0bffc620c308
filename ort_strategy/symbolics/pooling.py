"""Pooling and its gradients."""

from typing import Any, NoReturn

import torch

from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import KeptInTorch, built_in

aten = torch.ops.aten

_KINDS = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "avg_pool{}d", "_adaptive_avg_pool{}d")


@built_in(
    *(getattr(aten, kind.format(n) + end).default for kind in _KINDS for n in (2, 3) for end in ("", "_backward"))
)
def pool(g: Builder, *_: Any) -> NoReturn:
    raise KeptInTorch("stock ONNX pooling loses NaN and has no gradient")
