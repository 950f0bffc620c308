"""The operators of a lowered graph. A node with any other operator runs in torch."""

import enum
from dataclasses import dataclass
from typing import Any

NATIVE_DOMAIN = "ort_strategy"

IR_VERSION = 9
OPSET = 20
"""The version of stock ONNX operators that symbolics write. Every supported ONNX Runtime implements it."""


@dataclass(frozen=True)
class OnnxOp:
    """An ONNX operator, stock or native. The node's `args` are its inputs and its `kwargs` its attributes."""

    name: str
    domain: str = ""

    def __str__(self) -> str:
        return f"{self.domain or 'onnx'}::{self.name}"


@dataclass(frozen=True)
class TorchKernel:
    """One of torch's operators, called inside a session. It reads views in place, and its results are contiguous."""

    op: Any

    def __str__(self) -> str:
        return f"torch::{self.op}"


class Prim(enum.Enum):
    """A primitive, with torch's semantics. Tensors are in the node's `args`, all else in its `kwargs`."""

    # Sources, which cost nothing and are repeated wherever they are used.
    SCALAR = enum.auto()  # value: a number or a size
    SIZES = enum.auto()  # sizes: the elements of a 1-D int64 tensor
    CONSTANT = enum.auto()  # value: a tensor

    # Views. Every chain of them has a strided layout over its base.
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()  # order
    SLICE = enum.auto()  # dim, start, step: all within bounds and not negative
    EXPAND = enum.auto()  # keeps the rank

    # Pointwise. Operands broadcast, and share a dtype apart from WHERE's condition.
    COPY = enum.auto()
    CAST = enum.auto()
    ROUND = enum.auto()  # to: the half-precision dtype whose nearest value the float32 result takes
    NEG = enum.auto()
    ABS = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    SQRT = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()
    ERF = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    FLOOR = enum.auto()
    ISNAN = enum.auto()
    NOT = enum.auto()
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    FMA = enum.auto()  # a * b + c, rounded once where the CPU can
    DIV = enum.auto()  # floating point only
    POW = enum.auto()  # floating point only
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    EQ = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    WHERE = enum.auto()

    # Reductions. dims: sorted, not empty, and kept with size 1.
    SUM = enum.auto()
    MAX = enum.auto()

    CONCAT = enum.auto()  # dim
    MATMUL = enum.auto()  # operands of one rank, at least 2, with the same batch sizes
    DROPOUT_MASK = enum.auto()  # of a 0-d int64 seed; p: the chance of False. Only fused kernels have it.

    def __str__(self) -> str:
        return self.name.lower()


def _span(first: Prim, last: Prim) -> frozenset[Prim]:
    return frozenset(prim for prim in Prim if first.value <= prim.value <= last.value)


SOURCES = _span(Prim.SCALAR, Prim.CONSTANT)
VIEWS = _span(Prim.RESHAPE, Prim.EXPAND)
POINTWISE = _span(Prim.COPY, Prim.WHERE)
REDUCTIONS = _span(Prim.SUM, Prim.MAX)
