"""Makes a run fail on values that torch refuses. The graph is then replayed in torch, which raises its own error."""

import torch

from ort_strategy.ir import Size
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.tensor import Tensor


def from_zero(g: Builder, index: Tensor, length: Size) -> Tensor:
    """Negative indices moved out of range. ONNX would count them from the end where torch raises."""
    index = index.to(torch.int64)
    return g.where(index < 0, length, index)


def failing_if(g: Builder, is_refused: Tensor, x: Tensor) -> Tensor:
    """`x`, by way of a lookup that is out of range if any of `is_refused` holds."""
    position = is_refused.any().to(torch.int64).reshape([])
    return x * g.op("Gather", g.full([1], 1, x.dtype), position, shape=[])
