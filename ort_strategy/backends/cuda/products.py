"""Matrix products, as calls of torch's cuBLAS kernels on views."""

from typing import Any

import torch

from ort_strategy.backends.cuda.symbolics import cuda
from ort_strategy.ir import HALF_DTYPES, Size, layout_of
from ort_strategy.ops import Builder, KeptInTorch, Tensor
from ort_strategy.ops.tensor import Scalar
from ort_strategy.ops.views import pad
from ort_strategy.passes.lowering import TUNED_IN_TORCH

aten = torch.ops.aten

# cuBLAS is several times slower unless the rows of a half-precision matrix start at multiples of 16 bytes. That is
# worth a copy for a side as long as a vocabulary.
_ALIGNMENT = 8
_LEAST_PADDED = 2048


@cuda(aten.mm.default, aten.mm.dtype, aten.bmm.default)
def mm(g: Builder, a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _product(g, a, b, dtype=dtype)


@cuda(aten.addmm.default)
def addmm(g: Builder, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    if (beta, alpha) != (1, 1) or bias.shape != b.shape[1:]:
        raise KeptInTorch(TUNED_IN_TORCH)
    return _product(g, a, b, bias)


def _product(g: Builder, a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b + bias`, rounded to `dtype` if that is not the operands' own."""
    if a.rank > 2:
        return _call(g, aten.bmm.default, a, b, a, b)
    (rows, depth), columns = a.shape, b.shape[1]
    if a.dtype in HALF_DTYPES and g.backend.fuses:
        # Only the side along which a matrix is stored sets where its rows start.
        a = _padded(a, 0, _shortfall(rows) if _is_transposed(a) else 0)
        more = _shortfall(depth) if not _is_transposed(a) or _is_transposed(b) else 0
        a, b = _padded(a, 1, more), _padded(_padded(b, 0, more), 1, _shortfall(columns))
        bias = None if bias is None else pad(g, bias, 0, 0, _shortfall(columns))
    if bias is not None:
        # addmm takes scalars, which torch's C interface cannot pass.
        result = _call(g, aten.linear.default, a, b, a, b.transpose(), bias)
    elif dtype is not None:
        (result,) = g.torch_kernel(aten.mm.dtype, a, b, dtype, results=[(dtype, (a.shape[0], b.shape[1]))])
    else:
        result = _call(g, aten.mm.default, a, b, a, b)
    return result.narrow(0, 0, rows).narrow(1, 0, columns)


def _call(g: Builder, op: Any, a: Tensor, b: Tensor, *arguments: Tensor) -> Tensor:
    return g.torch_kernel(op, *arguments, results=[(a.dtype, (*a.shape[:-1], b.shape[-1]))])[0]


def _shortfall(size: Size) -> int:
    return -size % _ALIGNMENT if isinstance(size, int) and size >= _LEAST_PADDED else 0


def _is_transposed(x: Tensor) -> bool:
    strides = layout_of(x).strides
    return bool(strides[0] == 1 and strides[1] != 1)


def _padded(x: Tensor, dim: int, zeros: int) -> Tensor:
    """Stored in the same order, so that both products of a gradient share one copy."""
    if zeros and _is_transposed(x):
        return pad(x.g, x.transpose(), 1 - dim, 0, zeros).transpose()
    return pad(x.g, x, dim, 0, zeros) if zeros else x
