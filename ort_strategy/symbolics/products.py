"""Matrix products."""

import torch

from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import built_in
from ort_strategy.symbolics.tensor import Scalar, Tensor

aten = torch.ops.aten


@built_in(aten.mm.default, aten.bmm.default)
def mm(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@built_in(aten.addmm.default, aten.baddbmm.default)
def addmm(g: Builder, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    # A bias times 0 is left out, NaN and all.
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)
