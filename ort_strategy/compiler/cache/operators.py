"""How the cache names torch's operators, and what it knows of their definitions."""

from typing import Any

from ort_strategy.errors import Uncacheable
from ort_strategy.torch_compat.operators import autocast_dtypes
from ort_strategy.torch_compat.private import (
    OPDEFS,
    CustomOpDef,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
)

_KINDS = {OpOverload, OpOverloadPacket, HigherOrderOperator, CustomOpDef}
_BUILT_IN = {"aten", "prims", "ort_strategy"}
# Other higher-order operators may look things up in tables of the process.
_SELF_CONTAINED = {"autograd_function_apply", "tag_activation_checkpoint", "wrap_with_autocast", "wrap"}
_DEFINITION = ("_schema", "_init_fn", "_abstract_fn", "_setup_context_fn", "_backward_fn")


def is_operator(item: object) -> bool:
    """`isinstance` would ask each of the many subclasses of an abstract class."""
    return not _KINDS.isdisjoint(type(item).__mro__)


def operator_name(op: Any) -> str:
    """The path from `torch.ops`."""
    return f"{op.namespace}.{op.name()}" if isinstance(op, HigherOrderOperator) else str(op)


def operator_definition(op: Any) -> Any:
    """The name of an operator of torch's, or the Python that defines one of the user's."""
    if isinstance(op, CustomOpDef):
        return op._qualname, [getattr(op, name) for name in _DEFINITION], autocast_dtypes(op), str(op._opoverload.tags)
    name = operator_name(op)
    if isinstance(op, HigherOrderOperator):
        if op.name() in _SELF_CONTAINED:
            return name
    elif isinstance(op, OpOverloadPacket) and name.partition(".")[0] not in _BUILT_IN:
        return [getattr(op, overload) for overload in op.overloads()]
    elif isinstance(op, OpOverload) and op._name in OPDEFS:
        return OPDEFS[op._name]
    elif name.partition(".")[0] in _BUILT_IN:
        return name
    raise Uncacheable(f"the definition of {name} cannot be read")
