"""Group normalisation and its gradient. An image whose channels are last keeps them so."""

from typing import Any

import torch

from ort_strategy.ir import Prim, Size, layout_of
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.normalisation import moments, standardise_backward
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(
    "normalise_groups(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor scale) -> Tensor",
    tags=[torch.Tag.pointwise],
)
NORMALISE_GROUPS = torch.ops.ort_strategy.normalise_groups.default
"""The last step of a group norm, once the moments are known."""


def _normalise_in_torch(x: torch.Tensor, weight: Any, bias: Any, mean: torch.Tensor, scale: torch.Tensor) -> Any:
    y = ((x.reshape(*mean.shape, -1) - mean[..., None]) * scale[..., None]).view(*x.shape[:2], -1)
    y = y if weight is None else y * weight[:, None]
    return torch.empty_like(x).copy_((y if bias is None else y + bias[:, None]).view(x.shape))


_library.impl(NORMALISE_GROUPS, _normalise_in_torch, "CompositeExplicitAutograd")


class _Groups:
    """Views of an image as [batch, groups, channels of a group, pixels]."""

    def __init__(self, x: Tensor, groups: Size) -> None:
        self.has_channels_last = layout_of(x).has_channels_last
        self._image = x.shape
        self._shape = x.shape[0], groups, x.shape[1] // groups, x.count(range(2, x.rank))

    def of(self, x: Tensor) -> Tensor:
        return x.reshape(self._shape)

    def of_weight(self, weight: Tensor) -> Tensor:
        return weight.reshape([1, *self._shape[1:3], 1])

    def of_moment(self, moment: Tensor) -> Tensor:
        return moment.reshape([*self._shape[:2], 1, 1])

    def by_pixel(self, x: Tensor) -> Tensor:
        """[pixels, batch, channels], in which a sum over the pixels is one of columns."""
        return x.channels_last().reshape([self._shape[0], self._shape[3], self._image[1]]).transpose(0, 1)

    def sum_pixels(self, by_pixel: Tensor) -> Tensor:
        return by_pixel.sum(0).reshape([*self._shape[:3], 1])

    def mean(self, sums: Tensor) -> Tensor:
        return sums.sum(2) / (self._shape[2] * self._shape[3])

    def per_channel(self, x: Tensor, by_pixel: bool = False) -> Tensor:
        """Written out for each channel, since a kernel is slow to repeat a number a few times for every pixel."""
        shape = [1, *self._image[:2]] if by_pixel else [*self._image[:2], *[1] * (len(self._image) - 2)]
        return x.expand([*self._shape[:3], 1]).reshape(shape)


@built_in(aten.native_group_norm.default)
def group_norm(
    g: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> tuple[Tensor, ...]:
    *_, count, eps = sizes_and_eps
    groups = _Groups(x, count)
    if groups.has_channels_last:
        pixels = groups.by_pixel(x)
        mean, scale = moments(
            pixels,
            lambda terms: groups.mean(groups.sum_pixels(terms)),
            eps,
            lambda rough: groups.per_channel(rough, by_pixel=True),
        )
    else:
        mean, scale = moments(groups.of(x), lambda terms: terms.mean((2, 3)), eps)
    return normalise_groups(g, x, weight, bias, mean, scale), mean, scale


@built_in(NORMALISE_GROUPS)
def normalise_groups(
    g: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor
) -> Tensor:
    groups = _Groups(x, mean.shape[1])
    mean, gain = groups.of_moment(mean), groups.of_moment(scale)
    gain = gain if weight is None else gain * groups.of_weight(weight)
    offset = None if bias is None else groups.of_weight(bias)
    if groups.has_channels_last:
        y = (x - groups.per_channel(mean)) * groups.per_channel(gain)
        return y if offset is None else y + groups.per_channel(offset)
    y = (groups.of(x) - mean) * gain
    return y if offset is None else y + offset


@built_in(aten.native_group_norm_backward.default)
def group_norm_backward(
    g: Builder, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    groups = _Groups(x, mean.shape[1])
    mean, scale = groups.of_moment(mean), groups.of_moment(scale)
    weight = None if weight is None else groups.of_weight(weight)
    if not groups.has_channels_last:
        return standardise_backward(groups.of(grad), groups.of(x), mean, scale, weight, within=(2, 3), across=(0, 3))

    pixels = groups.by_pixel(grad)
    sums = groups.sum_pixels(pixels)
    products = groups.sum_pixels(pixels * (groups.by_pixel(x) - groups.per_channel(mean, by_pixel=True))) * scale
    gain = scale if weight is None else scale * weight
    offset, slope = groups.mean(sums * gain), groups.mean(products * gain) * scale
    # As one step, none of it is worked out ahead of the sums and stored.
    correction = g.pointwise(
        Prim.FMA, x - groups.per_channel(mean), groups.per_channel(-slope), groups.per_channel(-offset)
    )
    grad_x = g.pointwise(Prim.FMA, grad, groups.per_channel(gain), correction)
    return grad_x, products.sum(0), sums.sum(0)
