"""How this CPU multiplies bfloat16, and the operands of the kernels that do."""

import enum
from typing import Any

import torch

from ort_strategy import words
from ort_strategy.ir import VIEWS, Prim, layout_of
from ort_strategy.ir.operators import POINTWISE
from ort_strategy.ops import Tensor
from ort_strategy.runtime.native import KernelLibrary, bfloat16_level

_VARIABLE = "ORT_STRATEGY_BFLOAT16"


class Bfloat16(enum.Enum):
    """The kernels for products and convolutions, numbered as `bfloat16_level` numbers CPUs."""

    FLOAT32 = 0
    """The CPU has no bfloat16 instructions."""
    NATIVE = 1
    """It has them for vectors. With AVX2 they are emulated, which serves only to test this path."""
    TORCH = 2
    """It has matrix units, which only torch's kernels use."""

    @classmethod
    def chosen_for(cls, kernels: KernelLibrary) -> "Bfloat16":
        if not (word := words.variable(_VARIABLE)):
            return cls(bfloat16_level()) if kernels.isa == "avx512" else cls.FLOAT32
        chosen = words.choose(word, {each.name.lower(): each for each in cls}, _VARIABLE)
        if chosen is cls.NATIVE and kernels.isa == "avx512" and not bfloat16_level():
            raise ValueError(
                f"{_VARIABLE} is 'native', but this CPU lacks the instructions. Set ORT_STRATEGY_ISA=avx2."
            )
        return chosen

    @staticmethod
    def on(backend: Any) -> "Bfloat16":
        return backend.bfloat16

    @classmethod
    def of(cls, operand: Tensor) -> "Bfloat16":
        """For the operator that is being lowered."""
        return cls.on(operand.g.backend) if operand.g.traced_dtypes.get(operand) == torch.bfloat16 else cls.FLOAT32


def as_stored(x: Tensor) -> Tensor:
    """For a kernel that rounds as it reads. It stays float32 only where narrowing would take a pass of its own."""
    if x.node and x.op in VIEWS:
        source = as_stored(x.node.args[0])
        return x.g.primitive(x.op, [source], source.dtype, x.shape, **x.node.kwargs)
    if x.node and x.op is Prim.ROUND and x.node.kwargs["to"] == torch.bfloat16:
        unrounded: Tensor = x.node.args[0]
        layout = layout_of(unrounded)
        # Backward gets a narrow copy of an input in any case, since the input may change before then.
        if layout.base.node and layout.base.op not in POINTWISE and layout.is_contiguous:
            return unrounded
    return x.to(torch.bfloat16)
