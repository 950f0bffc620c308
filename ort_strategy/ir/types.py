"""Tensor types, whose sizes may be expressions of the symbols that each call binds."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import sympy
import torch

Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]

HALF_DTYPES = (torch.float16, torch.bfloat16)


def computing_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a symbolic works in for `dtype`. torch's own kernels widen half precision too."""
    return torch.float32 if dtype in HALF_DTYPES else dtype


def plain(size: Size) -> Size:
    """`size` as an int if it is a constant."""
    return int(size) if isinstance(size, sympy.Integer) else size


def numel(shape: Sequence[Size]) -> Size:
    return _product(*shape)


@functools.lru_cache(maxsize=4096)
def _product(*sizes: Size) -> Size:
    return plain(math.prod(sizes))


@functools.lru_cache(maxsize=4096)
def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every call. False means only that they are not known to be."""
    return a == b or (isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr) and sympy.expand(a - b) == 0)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(numel(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class TensorType:
    """What is known of a tensor before it exists."""

    dtype: torch.dtype
    shape: Shape
    device: torch.device
    order: tuple[int, ...] | None = None
    """The dimensions from outermost to innermost in torch's memory, unless that is their own order."""
    strided: bool = True
    """False for torch's sparse layouts."""
    dense: bool = True
    """False if torch's tensor has gaps, repeats or an offset in its storage."""

    @property
    def strides(self) -> Shape:
        """The strides of a dense tensor of this type."""
        order = self.order or range(len(self.shape))
        strides = dict(zip(order, contiguous_strides(tuple(self.shape[dim] for dim in order)), strict=True))
        return tuple(strides[dim] for dim in range(len(self.shape)))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
