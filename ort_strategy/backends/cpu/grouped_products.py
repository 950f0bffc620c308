"""The products of a mixture of experts, whose rows are sorted by expert."""

from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import tuned
from ort_strategy.ops import Builder, Tensor

aten = torch.ops.aten


@tuned(aten._grouped_mm.default)
def grouped_mm(g: Builder, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: Any) -> Any:
    if a.dtype != torch.float32 or ends is None or bias is not None or a.rank != 2:
        return NotImplemented
    return _product(g, a, b, ends) if b.rank == 3 else _outer_product(g, a.transpose(), b, ends)


# torch traces its own operator only in bfloat16, so in other dtypes transformers hands a tracer these two.
@tuned.when_defined("transformers::grouped_mm_fallback")
def experts(g: Builder, x: Tensor, weights: Tensor, ends: Tensor) -> Any:
    return _product(g, x, weights, ends) if x.dtype == torch.float32 else NotImplemented


@tuned.when_defined("transformers::grouped_mm_fallback_backward")
def experts_backward(g: Builder, x: Tensor, weights: Tensor, ends: Tensor, grad: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    # The gradient is stored as the weights are, so it is not transposed afterwards.
    if g.results[1].order == (0, 2, 1):
        d_weights = _outer_product(g, grad, x, ends).transpose()
    else:
        d_weights = _outer_product(g, x, grad, ends)
    return _product(g, grad, weights.transpose(), ends), d_weights


def _product(g: Builder, a: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    results = [(a.dtype, (a.shape[0], stack.shape[2]))]
    return g.native("GroupedProduct", *g.strided(a), *g.strided(stack), ends.to(torch.int64), results=results)[0]


def _outer_product(g: Builder, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    results = [(a.dtype, (ends.shape[0], a.shape[1], b.shape[1]))]
    return g.native("GroupedOuterProduct", *g.strided(a), *g.strided(b), ends.to(torch.int64), results=results)[0]
