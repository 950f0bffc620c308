"""Operators whose stock ONNX form takes more than twice as long as torch's kernel, by benchmarks/operators.py."""

from typing import Any

import torch

from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ir import layout_of
from ort_strategy.ops import Builder, KeptInTorch, Tensor

aten = torch.ops.aten

QUICKER_IN_TORCH = "torch's kernel is more than twice as quick as the stock ONNX operators"

_PADDING = [
    f"{mode}_pad{rank}d{part}"
    for mode in ("reflection", "replication")
    for rank in (1, 2, 3)
    for part in ("", "_backward")
]


@native(aten.cumsum.default, aten.flip.default, aten.prod.dim_int, aten.fmod.Tensor, aten.fmod.Scalar)
def on_floats(g: Builder, *_: Any, **__: Any) -> Any:
    """On integers they work out positions, which are few."""
    if g.result.dtype.is_floating_point:
        raise KeptInTorch(QUICKER_IN_TORCH)
    return NotImplemented


@native(*(getattr(aten, name).default for name in _PADDING))
def unless_whole_pixels_move(g: Builder, x: Tensor, *_: Any) -> Any:
    if not layout_of(x).has_channels_last:
        raise KeptInTorch(QUICKER_IN_TORCH)
    return NotImplemented


@native(aten.tan.default)
def tan(g: Builder, x: Tensor) -> Any:
    return x.sin() / x.cos() if x.dtype == torch.float32 else NotImplemented


@native(aten.cosh.default)
def cosh(g: Builder, x: Tensor) -> Any:
    return _half_exp(x.abs()) + (-x.abs()).exp() / 2 if x.dtype == torch.float32 else NotImplemented


@native(aten.sinh.default)
def sinh(g: Builder, x: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    large = _half_exp(x.abs())
    return g.where(x.abs() < 20, (x.expm1() - (-x).expm1()) / 2, g.where(x < 0, -large, large))


def _half_exp(x: Tensor) -> Tensor:
    """It is finite a little further than `exp` is."""
    root = (x / 2).exp()
    return root / 2 * root
