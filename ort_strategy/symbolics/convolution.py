"""Convolutions and their gradients."""

from typing import Any, NoReturn

import torch

from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import KeptInTorch, built_in

aten = torch.ops.aten


@built_in(aten.convolution.default, aten.convolution_backward.default)
def convolution(g: Builder, *_: Any) -> NoReturn:
    raise KeptInTorch("torch's convolutions and their gradients are quicker than stock ONNX operators")
