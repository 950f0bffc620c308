"""Matrix products and the inverse."""

import torch

from ort_strategy.ops.builder import Builder
from ort_strategy.ops.checks import failing_if
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Scalar, Tensor

aten = torch.ops.aten


@built_in(aten.mm.default, aten.bmm.default)
def mm(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@built_in(aten.addmm.default, aten.baddbmm.default)
def addmm(g: Builder, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    return scaled_sum(bias, a @ b, beta, alpha)


def scaled_sum(bias: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    product = product if alpha == 1 else product * alpha
    # A bias times 0 is left out, NaN and all.
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@built_in(aten.mv.default)
def mv(g: Builder, matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector).sum(-1)


@built_in(aten.addmv.default)
def addmv(g: Builder, bias: Tensor, matrix: Tensor, vector: Tensor, **scales: Scalar) -> Tensor:
    return addmm(g, bias.unsqueeze(-1), matrix, vector.unsqueeze(-1), **scales)


@built_in(aten.addbmm.default)
def addbmm(g: Builder, bias: Tensor, a: Tensor, b: Tensor, **scales: Scalar) -> Tensor:
    depth = a.count([0, 2])
    return addmm(g, bias, a.transpose(0, 1).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]]), **scales)


@built_in(aten.linalg_inv_ex.default)
def inverse(g: Builder, x: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    y = g.op("com.microsoft::Inverse", x, shape=x.shape, dtype=x.dtype)
    # A zero pivot spoils its row and those above. torch reports the pivot's number, and raises unless it is 0.
    pivot = g.where((x - x).isnan().any([-2, -1]), 0, (y - y).isnan().any(-1).to(torch.int64).sum(-2))
    return failing_if(g, pivot > 0, y) if check_errors else y, pivot
