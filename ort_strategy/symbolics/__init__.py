"""How each operator is written for ONNX Runtime. Importing a family registers its symbolics."""

from ort_strategy.symbolics import (
    activations,
    arithmetic,
    attention,
    batch_norm,
    convolution,
    creation,
    cross_entropy,
    fused_attention,
    indexing,
    losses,
    normalisation,
    pooling,
    products,
    random,
    reductions,
    views,
)
from ort_strategy.symbolics.builder import Builder
from ort_strategy.symbolics.registry import KeptInTorch, symbolic_for
from ort_strategy.symbolics.tensor import Tensor

__all__ = [
    "Builder",
    "KeptInTorch",
    "Tensor",
    "activations",
    "arithmetic",
    "attention",
    "batch_norm",
    "convolution",
    "creation",
    "cross_entropy",
    "fused_attention",
    "indexing",
    "losses",
    "normalisation",
    "pooling",
    "products",
    "random",
    "reductions",
    "symbolic_for",
    "views",
]
