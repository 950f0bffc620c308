"""Padding, and its gradients."""

from collections.abc import Callable, Iterator, Sequence

import sympy
import torch

from ort_strategy.ir import Size
from ort_strategy.ir.types import plain
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.creation import iota
from ort_strategy.ops.indexing import take
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.scattering import sum_slices
from ort_strategy.ops.tensor import Scalar, Tensor
from ort_strategy.ops.views import pad

aten = torch.ops.aten


def _by_dimension(x: Tensor, margins: Sequence[Size]) -> Iterator[tuple[int, Size, Size]]:
    return zip(reversed(range(x.rank)), margins[::2], margins[1::2], strict=False)


@built_in(aten.constant_pad_nd.default)
def constant_pad(g: Builder, x: Tensor, margins: Sequence[Size], value: Scalar) -> Tensor:
    for dim, before, after in _by_dimension(x, margins):
        added_before, added_after = (plain(sympy.Max(margin, 0)) for margin in (before, after))
        kept = x.narrow(dim, added_before - before, g.result.shape[dim] - added_before - added_after)
        x = pad(g, kept, dim, added_before, added_after, value)
    return x


def _reflected(positions: Tensor, last: Size) -> Tensor:
    return last - (last - positions.abs()).abs()


def _replicated(positions: Tensor, last: Size) -> Tensor:
    return positions.maximum(0).minimum(last)


def _register(mode: str, within_bounds: Callable[[Tensor, Size], Tensor]) -> None:
    def sources(g: Builder, length: Size, before: Size, after: Size) -> Tensor:
        return within_bounds(iota(g, before + length + after) - before, length - 1)

    @built_in(*(getattr(aten, f"{mode}_pad{rank}d").default for rank in (1, 2, 3)))
    def forward(g: Builder, x: Tensor, margins: Sequence[Size]) -> Tensor:
        for dim, before, after in _by_dimension(x, margins):
            x = take(g, x, dim, sources(g, x.shape[dim], before, after))
        return x

    @built_in(*(getattr(aten, f"{mode}_pad{rank}d_backward").default for rank in (1, 2, 3)))
    def backward(g: Builder, grad: Tensor, x: Tensor, margins: Sequence[Size]) -> Tensor:
        for dim, before, after in _by_dimension(x, margins):
            grad = sum_slices(g, grad, dim, sources(g, x.shape[dim], before, after), x.shape[dim])
        return grad


_register("reflection", _reflected)
_register("replication", _replicated)
