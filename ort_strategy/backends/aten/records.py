"""Writes a call of one of torch's operators as the record that csrc/torch/call.h describes."""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ort_strategy.backends.aten.calls import EXCHANGE, TorchCall
from ort_strategy.ir import VIEWS, Node, Size, TorchKernel, Value, layout_of
from ort_strategy.ir.graph import substitute
from ort_strategy.runtime.plan import Slot

# The numbers of torch's C interface.
TORCH_DTYPES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}
DEVICE_TYPES = {"cpu": 0, "cuda": 1}
_ENUMERATED: dict[Any, int] = {
    **TORCH_DTYPES,
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
}

_AS_IT_IS = _IN_PYTHON = -1


class _Tag(enum.IntEnum):
    BITS = 0
    OPERAND = 1
    SOME = 2
    LIST = 3


class _Inexpressible(Exception):
    """The C interface cannot pass an argument."""


@dataclass(frozen=True)
class EncodedCall:
    inputs: list[Value]
    """The bases of the operands."""
    viewed: set[Value]
    """Those that must be contiguous, because the node takes a view of them."""
    record: list[Size]
    attributes: dict[str, str]
    call: TorchCall


def encode(node: Node, number: int, *, borrowed: bool = False) -> EncodedCall:
    """`number` is its place among the session's calls. `borrowed` says that the inputs' memory is not torch's."""
    op = node.op.op if isinstance(node.op, TorchKernel) else node.op
    operands = list(dict.fromkeys(node.inputs))
    inputs = list(dict.fromkeys(layout_of(x).base for x in operands))
    args, kwargs = substitute((node.args, node.kwargs), {x: Slot(position) for position, x in enumerate(operands)})
    is_aten = getattr(op, "namespace", None) == "aten"
    record: list[Size] = [number, len(operands)]
    for operand in operands:
        layout = layout_of(operand)
        view = [len(layout.shape), layout.offset, *layout.shape, *layout.strides]
        record += [inputs.index(layout.base), *(view if operand.op in VIEWS else [_AS_IT_IS])]
    # A call that fails is made again, which only ATen's own operators are sure to bear.
    record += [len(node.outputs), *((is_aten and _arguments(op, args, kwargs)) or [_IN_PYTHON])]
    name, _, overload = op.name().partition(".")
    return EncodedCall(
        inputs,
        {layout_of(x).base for x in operands if x.op in VIEWS},
        record,
        {"operator": name, **({"overload_name": overload} if overload else {})},
        TorchCall(op, args, kwargs, copies_operands=borrowed and not is_aten),
    )


def exchange(operands: int) -> list[Size]:
    """The record of the call that gives Python a node's inputs, and gets the session's arguments."""
    return [EXCHANGE, operands, *(number for i in range(operands) for number in (i, _AS_IT_IS)), 0, _IN_PYTHON]


def bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Size] | None:
    schema = op._schema
    # Older releases box several results with each other's types.
    if any(str(result.real_type) != "Tensor" for result in schema.returns) or not schema.returns:
        return None
    given = [*args, *(kwargs.get(formal.name, formal.default_value) for formal in schema.arguments[len(args) :])]
    try:
        boxed = [_box(value, formal.real_type) for value, formal in zip(given, schema.arguments, strict=True)]
    except _Inexpressible:
        return None
    return [len(boxed), *(int(x) if isinstance(x, int) else x for argument in boxed for x in argument)]


def _box(value: Any, kind: Any) -> list[Size]:
    match kind.kind(), value:
        case "OptionalType", None:
            return [_Tag.BITS, 0]
        case "OptionalType", _:
            return [_Tag.SOME, *_box(value, kind.getElementType())]
        case "ListType", list() | tuple():
            return [_Tag.LIST, len(value), *(x for item in value for x in _box(item, kind.getElementType()))]
        case "TensorType", Slot(index):
            return [_Tag.OPERAND, index]
        case ("IntType" | "SymIntType" | "BoolType", int()) | ("IntType" | "SymIntType", sympy.Expr(is_integer=True)):
            return [_Tag.BITS, value]
        case "FloatType", int() | float():
            return [_Tag.BITS, bits_of(value)]
        case "ScalarTypeType" | "LayoutType" | "MemoryFormatType", _ if value in _ENUMERATED:
            return [_Tag.BITS, _ENUMERATED[value]]
        case "DeviceObjType", torch.device(type=name, index=index) if name in DEVICE_TYPES:
            return [_Tag.BITS, DEVICE_TYPES[name] << 32 | (-1 if index is None else index) & 0xFFFFFFFF]
    raise _Inexpressible
