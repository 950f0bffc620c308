"""The masks that tell which positions an operator reads."""

import torch

from ort_strategy.ir import Size
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.creation import iota

# No finite score makes up for this much, so the key's weight is exactly zero.
HIDING = -1e30


def visible_keys(g: Builder, mask: Tensor, rank: int) -> Tensor:
    """Of a mask of `scaled_dot_product_attention`: the keys that any query sees, as [batch, keys]."""
    return _for_any_query(mask, rank) if mask.dtype == torch.bool else unlowered_keys(g, mask, rank)


def unlowered_keys(g: Builder, mask: Tensor, rank: int) -> Tensor:
    """The same, for a mask that is added to scores of this rank. A query whose keys are lowered alike sees them all."""
    mask = _with_rank(mask, rank)
    return _for_any_query(~(mask - mask.max(-1) < HIDING), rank)


def kept_keys(g: Builder, is_kept: Tensor, rank: int) -> Tensor:
    """The same, for scores that are replaced by one low number where they are not kept."""
    is_kept = _with_rank(is_kept, rank)
    return _for_any_query(is_kept | ~is_kept.any(-1), rank)


def unfilled_keys(g: Builder, is_filled: Tensor, rank: int) -> Tensor:
    return kept_keys(g, ~is_filled, rank)


def _with_rank(mask: Tensor, rank: int) -> Tensor:
    return mask.reshape((1,) * (rank - mask.rank) + mask.shape)


def _for_any_query(is_seen: Tensor, rank: int) -> Tensor:
    return _with_rank(is_seen, rank).any(list(range(1, rank - 1)))


def other_than(g: Builder, x: Tensor, number: int) -> Tensor:
    return (~x if number else x) if x.dtype == torch.bool else ~x.eq(number)


def one_position(g: Builder, length: Size, index: Size) -> Tensor:
    return _is_at(g, length, g.scalar(index, torch.int64))


def one_of_each(g: Builder, length: Size, index: Tensor) -> Tensor:
    """What a gather of one position from each sequence reads."""
    return _is_at(g, length, index.reshape([index.shape[0], 1]))


def indexed(g: Builder, height: Size, width: Size, rows: Tensor, columns: Tensor) -> Tensor:
    """What `x[rows, columns]` reads."""
    return (
        _is_at(g, height, rows.reshape([height, 1])).unsqueeze(2) & _is_at(g, width, columns.reshape([height, 1, 1]))
    ).any(0)


def _is_at(g: Builder, length: Size, index: Tensor) -> Tensor:
    positions, index = iota(g, length), index.to(torch.int64)
    return positions.eq(index) | positions.eq(index + length)
