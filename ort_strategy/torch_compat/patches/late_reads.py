"""A custom backward, or a tensor's hook, that reads a setting or a tensor from Python.

Dynamo traces it along with forward, so it would miss a change that is made between the two, as a schedule does. Such a
read is a graph break, unless it is of a global that hardly ever changes. Those are noted, for backward to check.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.closures import module_of
from ort_strategy.source_files import is_installed
from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import around

_SCALARS = (variables.ConstantVariable, variables.SymNodeVariable)
_SETTINGS = (bool, int, float, str, type(None))

_assumed = WeakIdKeyDictionary()


def assumed_globals(output: Any) -> list[tuple[str, str]]:
    """The module and the name of each global that the backward of Dynamo's graph takes as a constant."""
    return sorted(_assumed.get(output, {}).values())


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
    operands = tx.stack[-2:]
    goes_on = original(tx)
    if goes_on and instruction and tx.stack and _may_change(tx.stack[-1], instruction, operands):
        assumed, source = _assumed.setdefault(tx.output, {}), tx.stack[-1].source
        if instruction.opname == "LOAD_GLOBAL" and (module := _module_if_steady(instruction.argval, tx)):
            assumed[source] = module, instruction.argval
        elif source not in assumed:
            break_graph("Backward reads a value that may change after forward")
    return goes_on


def _module_if_steady(name: str, tx: Any) -> str | None:
    """A schedule would neither be named in capitals, nor be the state of an installed library."""
    module = tx.f_globals.get("__name__")
    can_be_checked = name in tx.f_globals and module_of(tx.f_globals) is not None
    return module if can_be_checked and (name.isupper() or is_installed(tx.f_code.co_filename)) else None


def _may_change(value: Any, instruction: Any, operands: list[Any]) -> bool:
    """Whether it was just read from something older than the call."""
    if (source := getattr(value, "source", None)) is None:
        return False
    is_setting = isinstance(value, _SCALARS) and value.python_type() in _SETTINGS
    if not (is_setting or isinstance(value, variables.TensorVariable)):
        return False
    match instruction.opname:
        case "LOAD_ATTR":
            return _is_outside(operands[-1])
        case "BINARY_SUBSCR" | "BINARY_OP":
            return _is_outside(operands[0])
        case "LOAD_GLOBAL":
            return True
        case "LOAD_DEREF":
            return is_setting or "__closure__" in source.name
    return is_setting and instruction.opname.startswith("CALL")


def _is_outside(holder: Any) -> bool:
    """What forward has put on `ctx`, or in a container of its own, is settled."""
    return holder.source is not None and not isinstance(holder, (variables.TensorVariable, *_SCALARS))
