"""The masks that tell which positions an operator reads."""

import torch

from ort_strategy.ir import Size
from ort_strategy.ops import Builder, Tensor

# No finite score makes up for this much, so the key's weight is exactly zero.
_HIDING = -1e30


def visible_keys(g: Builder, mask: Tensor) -> Tensor:
    """Of an attention mask: the keys that any query sees, as [batch, keys]."""
    mask = mask.reshape((1,) * (4 - mask.rank) + mask.shape)
    # A query whose keys are all lowered alike sees them all.
    return (mask if mask.dtype == torch.bool else ~(mask - mask.max(-1) < _HIDING)).any([1, 2])


def other_than(g: Builder, x: Tensor, number: int) -> Tensor:
    return ~x.eq(number)


def one_position(g: Builder, length: Size, index: Size) -> Tensor:
    return _is_at(g, length, g.scalar(index, torch.int64))


def indexed(g: Builder, height: Size, width: Size, rows: Tensor, columns: Tensor) -> Tensor:
    """What `x[rows, columns]` reads."""
    return (
        _is_at(g, height, rows.reshape([height, 1])).unsqueeze(2) & _is_at(g, width, columns.reshape([height, 1, 1]))
    ).any(0)


def _is_at(g: Builder, length: Size, index: Tensor) -> Tensor:
    start, limit, step = (g.scalar(number, torch.int64) for number in (0, length, 1))
    positions, index = g.op("Range", start, limit, step, shape=[length]), index.to(torch.int64)
    return positions.eq(index) | positions.eq(index + limit)
