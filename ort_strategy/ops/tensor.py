"""The tensors that symbolics compute with. Their methods add primitives to the graph being lowered."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import sympy
import torch

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import HALF_DTYPES, Prim, Shape, Size, Value, layout_of, numel, same_shape, same_size
from ort_strategy.ir.layout import channels_last
from ort_strategy.ir.types import plain

if TYPE_CHECKING:
    from ort_strategy.ops.builder import Builder

Scalar: TypeAlias = bool | int | float | sympy.Basic
Operand: TypeAlias = "Tensor | Scalar"
Dims: TypeAlias = int | Iterable[int] | None


def _unary(prim: Prim) -> Callable[["Tensor"], "Tensor"]:
    return lambda x: x.g.pointwise(prim, x)


def _binary(prim: Prim) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda x, y: x.g.pointwise(prim, x, y)


def _reflected(prim: Prim) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda x, y: x.g.pointwise(prim, y, x)


@dataclass(eq=False, repr=False)
class Tensor(Value):
    """A value of a lowered graph. Nothing promotes: operands must share a dtype, which scalars take on."""

    g: "Builder" = field(kw_only=True)
    shaped: bool = field(default=True, kw_only=True)
    """False for the result of an ONNX operator whose shape nobody stated."""

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        if not self.shaped:
            raise UnsupportedError(f"the shape of {self.op}'s result is not known: pass `shape=` to `g.op`")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def dim(self, dim: int) -> int:
        """`dim` counted from the front."""
        return dim % max(self.rank, 1)

    def dims(self, dims: Dims) -> tuple[int, ...]:
        """`dims` counted from the front and sorted. None stands for all."""
        if dims is None or self.rank == 0:
            return tuple(range(self.rank))
        return tuple(sorted(map(self.dim, [dims] if isinstance(dims, int) else dims)))

    def count(self, dims: Dims = None) -> Size:
        """The number of elements that a reduction over `dims` combines."""
        return numel([self.shape[dim] for dim in self.dims(dims)])

    def is_full_of(self, number: Scalar) -> bool:
        """Whether every element is known now to be `number`."""
        base = layout_of(self).base
        return base.node is not None and base.op is Prim.SCALAR and base.node.kwargs["value"] == number

    def stands_for(self, half: torch.dtype) -> bool:
        """Whether it is float32, and has just been widened from that half-precision dtype or rounded to it."""
        node = layout_of(self).base.node
        if node is None or self.dtype != torch.float32 or half not in HALF_DTYPES:
            return False
        return (
            node.kwargs["to"] == half if node.op is Prim.ROUND else node.op is Prim.CAST and node.args[0].dtype == half
        )

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while its graph is built: use `g.where`")

    __neg__, __invert__, abs = _unary(Prim.NEG), _unary(Prim.NOT), _unary(Prim.ABS)
    exp, expm1, log, log1p = _unary(Prim.EXP), _unary(Prim.EXPM1), _unary(Prim.LOG), _unary(Prim.LOG1P)
    sqrt, tanh, sigmoid, erf = _unary(Prim.SQRT), _unary(Prim.TANH), _unary(Prim.SIGMOID), _unary(Prim.ERF)
    sin, cos, floor, isnan = _unary(Prim.SIN), _unary(Prim.COS), _unary(Prim.FLOOR), _unary(Prim.ISNAN)
    __add__, __radd__ = _binary(Prim.ADD), _reflected(Prim.ADD)
    __sub__, __rsub__ = _binary(Prim.SUB), _reflected(Prim.SUB)
    __mul__, __rmul__ = _binary(Prim.MUL), _reflected(Prim.MUL)
    __truediv__, __rtruediv__ = _binary(Prim.DIV), _reflected(Prim.DIV)
    __pow__, __rpow__ = _binary(Prim.POW), _reflected(Prim.POW)
    __lt__, __gt__ = _binary(Prim.LT), _reflected(Prim.LT)
    __le__, __ge__ = _binary(Prim.LE), _reflected(Prim.LE)
    __and__, __or__, eq = _binary(Prim.AND), _binary(Prim.OR), _binary(Prim.EQ)
    maximum, minimum = _binary(Prim.MAXIMUM), _binary(Prim.MINIMUM)

    def to(self, dtype: torch.dtype) -> "Tensor":
        if dtype == self.dtype:
            return self
        if self.node and self.op is Prim.ROUND and self.node.kwargs["to"] == dtype:
            return self.node.args[0].to(dtype)
        if self.node and not self.g.backend.holds_halves and self.stands_for(dtype):
            source: Tensor = self.node.args[0].to(dtype)
            if self.op is Prim.CAST:
                return source
            # All views of a value then share one narrow copy.
            return self.g.primitive(self.op, [source], dtype, self.shape, **self.node.kwargs)
        return self.g.primitive(Prim.CAST, [self], dtype, self.shape)

    def copy(self) -> "Tensor":
        """The same elements in contiguous memory of their own."""
        return self.g.pointwise(Prim.COPY, self)

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        shape = tuple(map(plain, shape))
        if same_shape(shape, self.shape):
            return self
        if self.node and self.op is Prim.RESHAPE:
            return self.node.args[0].reshape(shape)
        source = self if layout_of(self).reshaped(shape) else self.copy()
        return self.g.primitive(Prim.RESHAPE, [source], self.dtype, shape)

    def unsqueeze(self, dim: int) -> "Tensor":
        dim %= self.rank + 1
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def at_least_1d(self) -> "Tensor":
        return self.reshape(self.shape or (1,))

    def permute(self, dims: Iterable[int]) -> "Tensor":
        order = tuple(map(self.dim, dims))
        if order == tuple(range(self.rank)):
            return self
        if self.node and self.op is Prim.PERMUTE:
            return self.node.args[0].permute([self.node.kwargs["order"][dim] for dim in order])
        return self.g.primitive(Prim.PERMUTE, [self], self.dtype, [self.shape[dim] for dim in order], order=order)

    def unpermute(self, dims: Sequence[int]) -> "Tensor":
        """Undoes `permute(dims)`."""
        return self.permute(map(dims.index, range(self.rank)))

    def channels_last(self) -> "Tensor":
        """An image of shape [batch, channels, ...], with its channels moved to the end."""
        return self.permute(channels_last(self.rank))

    def transpose(self, first: int = -2, second: int = -1) -> "Tensor":
        swap = {self.dim(first): self.dim(second), self.dim(second): self.dim(first)}
        return self.permute(swap.get(dim, dim) for dim in range(self.rank))

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> "Tensor":
        """`length` elements along `dim`, from `start` on. They must all lie within bounds."""
        dim = self.dim(dim)
        if start == 0 and step == 1 and same_size(length, self.shape[dim]):
            return self
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        if self.node and self.op is Prim.EXPAND:  # A stock operator would write all the copies first.
            source: Tensor = self.node.args[0]
            return (source if source.shape[dim] == 1 else source.narrow(dim, start, length, step)).expand(shape)
        return self.g.primitive(Prim.SLICE, [self], self.dtype, shape, dim=dim, start=plain(start), step=step)

    def expand(self, shape: Sequence[Size]) -> "Tensor":
        x = self.reshape((1,) * (len(shape) - self.rank) + self.shape)
        if all(old != 1 or new == 1 for old, new in zip(x.shape, shape, strict=True)):
            return x
        return self.g.primitive(Prim.EXPAND, [x], self.dtype, shape)

    def sum(self, dims: Dims = None) -> "Tensor":
        """The sum over `dims`, which are kept with size 1."""
        return self._reduce(Prim.SUM, dims, of_nothing=0)

    def max(self, dims: Dims = None) -> "Tensor":
        """The maximum over `dims`, which are kept with size 1."""
        if self.dtype == torch.bool:
            return self.any(dims)
        return self._reduce(Prim.MAX, dims, of_nothing=-math.inf)

    def min(self, dims: Dims = None) -> "Tensor":
        """The minimum over `dims`, which are kept with size 1."""
        return self._in_reverse_order().max(dims)._in_reverse_order()

    def any(self, dims: Dims = None) -> "Tensor":
        """Whether anything is not zero over `dims`, which are kept with size 1."""
        return self.to(torch.bool).to(torch.float32).sum(dims) > 0

    def mean(self, dims: Dims = None) -> "Tensor":
        """The mean over `dims`, which are kept with size 1."""
        return self.sum(dims) / self.count(dims)

    def _in_reverse_order(self) -> "Tensor":
        # The least integer has no negative.
        return -self if self.dtype.is_floating_point else ~self if self.dtype == torch.bool else -1 - self

    def _reduce(self, prim: Prim, dims: Dims, of_nothing: float) -> "Tensor":
        reduced = tuple(dim for dim in self.dims(dims) if self.shape[dim] != 1)
        if not reduced:
            return self
        shape = [1 if dim in reduced else size for dim, size in enumerate(self.shape)]
        if 0 in self.shape:
            return self.g.full(shape, of_nothing, self.dtype)
        return self.g.primitive(prim, [self], self.dtype, shape, dims=reduced)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        shape = (*self.shape[:-1], other.shape[-1])
        if self.shape[-1] == 0:  # Older releases of ONNX Runtime refuse a sum of no terms.
            return self.g.full(shape, 0, self.dtype)
        return self.g.primitive(Prim.MATMUL, [self, other], self.dtype, shape)
