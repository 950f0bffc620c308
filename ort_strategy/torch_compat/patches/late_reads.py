"""A custom backward, or a tensor's hook, that reads a setting from Python.

Dynamo traces it along with forward, so it would miss a change that is made between the two, as a schedule does.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import around

_READS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "BINARY_SUBSCR", "BINARY_OP")
_SETTLED = (variables.misc.AutogradFunctionContextVariable, variables.TensorVariable)
_NUMBERS = (variables.ConstantVariable, variables.SymNodeVariable)


@contextlib.contextmanager
def late_reads_stay_in_python() -> Iterator[None]:
    def watched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with around(InstructionTranslatorBase, "step", _step):
            return original(*args, **kwargs)

    with (
        around(AutogradFunctionApplyVariable, "trace_backward_graph", watched),
        around(variables.TensorVariable, "_method_register_hook", watched),
    ):
        yield


def _step(original: Callable[..., bool], tx: Any) -> bool:
    instruction = tx.instructions[tx.instruction_pointer] if tx.instruction_pointer is not None else None
    holder = tx.stack[-1] if tx.stack else None
    goes_on = original(tx)
    if goes_on and instruction and tx.stack and _is_setting(tx.stack[-1], instruction, holder):
        break_graph("Backward reads a number that may change after forward")
    return goes_on


def _is_setting(value: Any, instruction: Any, holder: Any) -> bool:
    """What forward has put on `ctx` is settled, and so is a constant, which has its name in capitals."""
    source = getattr(value, "source", None) if value is not None else None
    if source is None or str(instruction.argval).isupper():
        return False
    if instruction.opname == "LOAD_ATTR" and isinstance(holder, _SETTLED):
        return False
    is_lookup = instruction.opname.startswith("CALL") and type(source).__name__ == "DictGetItemSource"
    return (instruction.opname in _READS or is_lookup) and isinstance(value, _NUMBERS) and _is_number(value)


def _is_number(value: Any) -> bool:
    return value.python_type() in (bool, int, float)
