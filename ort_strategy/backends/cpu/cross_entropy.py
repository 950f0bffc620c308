"""The native kernels of cross-entropy.

The projected operators stand for `logits = features @ weight.T + bias` too, and give the gradients of those three that
are `wanted`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ir import Shape
from ort_strategy.ops import Builder, Tensor
from ort_strategy.ops.cross_entropy import (
    CROSS_ENTROPY,
    CROSS_ENTROPY_GRADIENT,
    GRADIENT_ARGUMENTS,
    PROJECTED_CROSS_ENTROPY,
    RULE,
)

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(
    f"projected_cross_entropy_gradient({GRADIENT_ARGUMENTS}, Tensor? features, Tensor? weight, "
    f"bool[3] wanted, {RULE}) -> (Tensor?, Tensor?, Tensor?)"
)
_library.define("scale_nonzeros(Tensor x, Tensor factor) -> Tensor")

PROJECTED_CROSS_ENTROPY_GRADIENT = torch.ops.ort_strategy.projected_cross_entropy_gradient.default
SCALE_NONZEROS = torch.ops.ort_strategy.scale_nonzeros.default


def _results(g: Builder) -> list[tuple[torch.dtype, Shape]]:
    """The kernels leave a gradient that is not wanted empty."""
    return [(torch.float32, result.shape if result else (0,)) for result in g.results]


@native(CROSS_ENTROPY)
def cross_entropy(g: Builder, logits: Tensor, labels: Tensor, **rule: Any) -> tuple[Tensor, ...]:
    return g.native("CrossEntropy", logits, labels, results=_results(g), **rule)


@native(CROSS_ENTROPY_GRADIENT)
def cross_entropy_gradient(g: Builder, *inputs: Tensor, **rule: Any) -> tuple[Tensor, ...]:
    return g.native("CrossEntropyGradient", *inputs, results=_results(g), **rule)


@native(PROJECTED_CROSS_ENTROPY)
def projected_cross_entropy(
    g: Builder,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scales: Tensor | None,
    wanted: Sequence[bool],
    **rule: Any,
) -> tuple[Tensor, ...]:
    """Without `scales`, the gradients are those of the sum of the losses."""
    inputs = [*g.strided(features), *g.strided(weight), bias, labels, scales]
    return g.native("ProjectedCrossEntropy", *inputs, results=_results(g), wanted=list(map(int, wanted)), **rule)


@native(PROJECTED_CROSS_ENTROPY_GRADIENT)
def projected_cross_entropy_gradient(
    g: Builder,
    scales: Tensor,
    logits: Tensor,
    labels: Tensor,
    normalisers: Tensor,
    features: Tensor | None,
    weight: Tensor | None,
    wanted: Sequence[bool],
    **rule: Any,
) -> tuple[Tensor, ...]:
    """An operand is left out if the other's gradient is not wanted. It is not read then, so only its shape counts."""
    width = next(x.shape[1] for x in (features, weight) if x is not None)
    inputs: list[Tensor | None] = [scales, logits, labels, normalisers]
    for operand, height in zip((features, weight), logits.shape, strict=True):
        inputs += g.strided(g.full((height, width), 0, logits.dtype) if operand is None else operand)
    flags = list(map(int, wanted))
    return g.native("ProjectedCrossEntropyGradient", *inputs, results=_results(g), wanted=flags, **rule)


@native(SCALE_NONZEROS)
def scale_nonzeros(g: Builder, x: Tensor, factor: Tensor) -> Tensor:
    """The mean over no labels makes the factor infinite, and the gradients must still be zero."""
    return g.where(x.eq(0), x, x * factor)
