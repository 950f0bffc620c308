"""Resizing, one axis at a time. torch's decomposition gathers every corner at the result's size."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_strategy.ops.backend import Backend, Substitute, can_fuse
from ort_strategy.options import Options
from ort_strategy.torch_compat.private import suggest_memory_format

aten = torch.ops.aten

Taps = Callable[[Tensor], list[tuple[Tensor, Tensor]]]
"""For places between the elements of an axis: the positions of their neighbours, each with its weight."""


def _linear(places: Tensor) -> list[tuple[Tensor, Tensor]]:
    places = places.clamp(min=0)
    before = places.floor()
    return [(before, 1 - (places - before)), (before + 1, places - before)]


def _cubic(places: Tensor, a: float = -0.75) -> list[tuple[Tensor, Tensor]]:
    def near(distance: Tensor) -> Tensor:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a

    before = places.floor()
    t = places - before
    return [(before - 1, far(t + 1)), (before, near(t)), (before + 1, near(1 - t)), (before + 2, far(2 - t))]


def _resize(
    taps: Taps,
    options: Options,
    backend: Backend,
    original: Callable[..., Any],
    x: Tensor,
    sizes: Sequence[int] | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Tensor:
    if not can_fuse(backend, x) or x.numel() == 0 or len(sizes or factors or ()) != x.dim() - 2:
        return original(x, sizes, align_corners, factors)
    lengths = sizes or [torch.sym_int(old * factor) for old, factor in zip(x.shape[2:], factors or (), strict=True)]
    if any(new <= 0 for new in lengths) or tuple(lengths) == x.shape[2:]:
        return original(x, sizes, align_corners, factors)
    y = x.float()
    for dim in reversed(range(2, x.dim())):
        old, new, factor = x.shape[dim], lengths[dim - 2], factors[dim - 2] if factors else None
        if taps is _linear and new == old:  # There torch copies, whatever the factor.
            continue
        steps = torch.arange(new, dtype=torch.float32, device=x.device)
        if align_corners:
            places = steps * ((old - 1) / (new - 1) if new > 1 else 0.0)
        else:
            places = (steps + 0.5) * (1 / factor if factor else old / new) - 0.5
        shape = [-1, *[1] * (x.dim() - dim - 1)]
        terms = [y.index_select(dim, at.long().clamp(0, old - 1)) * weight.view(shape) for at, weight in taps(places)]
        y = functools.reduce(operator.add, terms)
    return y.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _repeat_nearest(
    options: Options,
    backend: Backend,
    original: Callable[..., Any],
    x: Tensor,
    sizes: Sequence[int] | None,
    factors: Sequence[float] | None,
) -> Tensor:
    """Doubling needs no positions, and fuses with its neighbours."""
    doubles = factors and not sizes and list(factors) == [2] * (x.dim() - 2)
    if not (doubles and can_fuse(backend, x)) or x.numel() == 0:
        return original(x, sizes, factors)
    y = x.float()
    for dim in reversed(range(2, x.dim())):
        y = torch.stack([y, y], dim + 1).flatten(dim, dim + 1)
    # It is no view, so it may be changed in place.
    return y.to(x.dtype).clone(memory_format=suggest_memory_format(x))


SUBSTITUTES: dict[Any, Substitute] = {
    **dict.fromkeys(
        (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec), _repeat_nearest
    ),
    aten.upsample_bilinear2d.vec: functools.partial(_resize, _linear),
    aten.upsample_trilinear3d.vec: functools.partial(_resize, _linear),
    aten.upsample_bicubic2d.vec: functools.partial(_resize, _cubic),
}
