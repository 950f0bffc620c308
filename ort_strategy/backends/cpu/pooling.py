"""Pooling and its gradients. torch turns pooling in one dimension into pooling in two."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ort_strategy.backends.cpu.images import image_kernel, per_axis, require_image_kernels
from ort_strategy.backends.cpu.symbolics import tuned
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import Symbolic
from ort_strategy.ops.tensor import Tensor

aten = torch.ops.aten

Results = tuple[Tensor, ...]


def _pooling(name: str) -> Callable[[Symbolic], Symbolic]:
    """Register a symbolic for two and for three spatial axes. It takes their number first."""

    def decorate(symbolic: Symbolic) -> Symbolic:
        for axes in (2, 3):
            tuned(getattr(aten, name.format(axes)).default)(functools.partial(symbolic, axes))
        return symbolic

    return decorate


def _kernel(axes: int, g: Builder, name: str, *images: Tensor, **attributes: Any) -> Results:
    """torch also pools a single image, with no batch dimension."""
    require_image_kernels(images[0])
    batch = (1,) * (axes + 2 - images[0].rank)
    inputs = [x.reshape((*batch, *x.shape)).channels_last() for x in images]
    like = [replace(result, shape=(*batch, *result.shape)) for result in g.results]
    return image_kernel(g, name, *inputs, like=like, **attributes)


def _windows(axes: int, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> dict[str, Any]:
    settings = {"kernel": kernel, "stride": stride or kernel, "padding": padding}
    return {name: per_axis(values, axes) for name, values in settings.items()}


def _averaging(axes: int, *settings: Any) -> dict[str, Any]:
    *windows, _ceil_mode, counts_padding, divisor = settings
    return _windows(axes, *windows) | {"counts_padding": counts_padding, "divisor": divisor or 0}


@_pooling("max_pool{}d_with_indices")
def max_pool(axes: int, g: Builder, x: Tensor, *settings: Any) -> Results:
    *windows, dilation, _ceil_mode = settings
    return _kernel(axes, g, "MaxPool", x, **_windows(axes, *windows), dilation=per_axis(dilation, axes))


@_pooling("adaptive_max_pool{}d")
def adaptive_max_pool(axes: int, g: Builder, x: Tensor, size: Any) -> Results:
    return _kernel(axes, g, "MaxPool", x)


@_pooling("max_pool{}d_with_indices_backward")
@_pooling("adaptive_max_pool{}d_backward")
def max_pool_backward(axes: int, g: Builder, grad: Tensor, x: Tensor, *rest: Any) -> Results:
    *_settings, indices = rest
    return _kernel(axes, g, "MaxPoolGrad", grad, indices)


@_pooling("avg_pool{}d")
def average_pool(axes: int, g: Builder, x: Tensor, *settings: Any) -> Results:
    return _kernel(axes, g, "AveragePool", x, **_averaging(axes, *settings))


@_pooling("avg_pool{}d_backward")
def average_pool_backward(axes: int, g: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Results:
    return _kernel(axes, g, "AveragePoolGrad", grad, **_averaging(axes, *settings))


@_pooling("_adaptive_avg_pool{}d")
def adaptive_average_pool(axes: int, g: Builder, x: Tensor, size: Any) -> Results:
    return _kernel(axes, g, "AveragePool", x)


@_pooling("_adaptive_avg_pool{}d_backward")
def adaptive_average_pool_backward(axes: int, g: Builder, grad: Tensor, x: Tensor) -> Results:
    return _kernel(axes, g, "AveragePoolGrad", grad)
