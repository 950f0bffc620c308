"""Sets of a tensor's elements, picked by masks whose values are known only when the graph runs."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy

from ort_strategy.ir import Shape, Size
from ort_strategy.ir.types import contiguous_strides, plain
from ort_strategy.ops import Builder, Tensor


class Axis(NamedTuple):
    """Element `i` of a tensor is at `i // stride % length`, whatever its shape. So a reshape changes nothing."""

    stride: Size
    length: Size


class Condition(NamedTuple):
    """The elements at which `make_mask(g, *arguments)` is true. Its elements are numbered along `axes`."""

    make_mask: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    axes: tuple[Axis, ...]


Positions = tuple[tuple[Condition, ...], ...]
"""The elements that meet all the conditions of any one entry. Leaving a condition out only makes the set larger."""

NOWHERE: Positions = ()
EVERYWHERE: Positions = ((),)

_MOST_ENTRIES = 32


def union(*sets: Positions) -> Positions:
    entries = list(dict.fromkeys(entry for each in sets for entry in each))
    widest = tuple(entry for entry in entries if not any(set(other) < set(entry) for other in entries))
    return widest if len(widest) <= _MOST_ENTRIES else EVERYWHERE


def restricted(
    positions: Positions, shape: Shape, dims: list[int], make_mask: Callable[..., Tensor], *arguments: Any
) -> Positions:
    """Those of `positions`, in a tensor of `shape`, at which a mask along `dims` is true."""
    axes = tuple(Axis(contiguous_strides(shape)[dim], shape[dim]) for dim in dims if shape[dim] != 1)
    condition = Condition(make_mask, arguments, axes)
    return tuple(entry if not axes or condition in entry else (*entry, condition) for entry in positions)


def carried(positions: Positions, shape: Shape, target: Shape, dims: Mapping[int, int]) -> Positions:
    """From a tensor of `shape` to one of `target`. `dims` pairs the dimensions that correspond."""

    def carry(condition: Condition) -> Condition | None:
        axes = [_carried(axis, shape, target, tuple(dims.items())) for axis in condition.axes]
        return condition._replace(axes=sum(axes, ())) if all(axes) else None

    return union(tuple(tuple(filter(None, map(carry, entry))) for entry in positions))


def as_mask(g: Builder, positions: Any, count: Size) -> Tensor:
    """For a tensor of `count` elements. `positions` may have become plain tuples, as the arguments of a node do."""
    entries = [functools.reduce(operator.and_, (_spread(g, count, *each) for each in entry)) for entry in positions]
    return functools.reduce(operator.or_, entries)


def _spread(g: Builder, count: Size, make_mask: Callable[..., Tensor], arguments: Any, axes: Any) -> Tensor:
    def depth(index: int) -> int:
        return sum(_quotient(stride, axes[index][0]) is not None for stride, _ in axes)

    order = sorted(range(len(axes)), key=depth)
    mask = make_mask(g, *arguments).reshape([length for _, length in axes]).permute(order)
    own: list[Size] = []
    repeated: list[Any] = []
    outer = count
    for stride, length in (axes[index] for index in order):
        own += [1, length]
        repeated += [_quotient(outer, stride * length), length]
        outer = stride
    return mask.reshape([*own, 1]).expand([*repeated, outer]).reshape([count])


@functools.lru_cache(maxsize=4096)
def _carried(axis: Axis, shape: Shape, target: Shape, dims: tuple[tuple[int, int], ...]) -> tuple[Axis, ...]:
    """Empty if it has no counterpart. One that spans several dimensions is split."""
    strides = contiguous_strides(shape)
    for dim, target_dim in dims:
        inner = _quotient(axis.stride, strides[dim])
        if inner is not None and _quotient(shape[dim], inner * axis.length) is not None:
            is_whole = _quotient(shape[dim], target[target_dim]) == 1
            return (Axis(plain(contiguous_strides(target)[target_dim] * inner), axis.length),) if is_whole else ()
    for stride in strides:
        lower = _quotient(stride, axis.stride)
        if lower not in (None, 1) and (upper := _quotient(axis.length, lower)) not in (None, 1):
            parts = [_carried(part, shape, target, dims) for part in (Axis(stride, upper), Axis(axis.stride, lower))]
            return sum(parts, ()) if all(parts) else ()
    return ()


@functools.lru_cache(maxsize=4096)
def _quotient(a: Size, b: Size) -> Any:
    """None unless it is a whole number in every call."""
    if a == 0 or b == 0:
        return None
    quotient = sympy.cancel(sympy.sympify(a) / b)
    return plain(quotient) if sympy.denom(quotient) == 1 and quotient.is_integer else None
