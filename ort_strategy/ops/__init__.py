"""How each operator is written for ONNX Runtime. Importing a family registers its symbolics."""

from ort_strategy.ops import (
    activations,
    arithmetic,
    attention,
    batch_norm,
    creation,
    elementary,
    extremes,
    group_norm,
    indexing,
    kept,
    logic,
    losses,
    normalisation,
    padding,
    products,
    random,
    rearranging,
    reductions,
    rounding,
    scattering,
    views,
)
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registrations import symbolic_for
from ort_strategy.ops.registry import KeptInTorch
from ort_strategy.ops.tensor import Tensor

__all__ = [
    "Builder",
    "KeptInTorch",
    "Tensor",
    "activations",
    "arithmetic",
    "attention",
    "batch_norm",
    "creation",
    "elementary",
    "extremes",
    "group_norm",
    "indexing",
    "kept",
    "logic",
    "losses",
    "normalisation",
    "padding",
    "products",
    "random",
    "rearranging",
    "reductions",
    "rounding",
    "scattering",
    "symbolic_for",
    "views",
]
