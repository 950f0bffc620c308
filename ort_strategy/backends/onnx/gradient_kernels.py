"""The gradient kernels of the training build that are quicker than stock operators. The native ones are quicker yet."""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.ir import Size
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.registry import Symbolics

aten = torch.ops.aten

gradient_kernels = Symbolics()


@gradient_kernels(aten.native_layer_norm_backward)
def layer_norm_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_: Any,
) -> Any:
    # The kernel needs a weight, and refuses rows of one element.
    if x.dtype != torch.float32 or weight is None or weight.count() == 1 or x.count() == 0:
        return NotImplemented
    results = [(x.dtype, x.shape), (x.dtype, weight.shape), (x.dtype, weight.shape)]
    return g.ops(
        "com.microsoft::LayerNormalizationGrad", grad, x, weight, mean, scale, results=results, axis=-len(shape)
    )


@gradient_kernels(aten._softmax_backward_data)
def softmax_backward(g: Builder, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
    if y.dtype != torch.float32 or not y.rank or y.dim(dim) != y.rank - 1 or 0 in y.shape:
        return NotImplemented
    return g.op("com.microsoft::SoftmaxGrad_13", grad, y, axis=-1, shape=y.shape)
