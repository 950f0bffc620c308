"""The longest of a batch's lengths, as in `torch.arange(lengths.max())` or `int(lengths.max())`.

Python needs its value, which would end the graph. If `lengths` is one of the graph's inputs, that value is known before
the graph runs. So it becomes an input too, with guards like those of any size.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.torch_compat.dynamo import is_found_from_frame, known, source_value
from ort_strategy.torch_compat.names import around

_LENGTH_TYPES = (torch.int64, torch.int32)
_FUNCTIONS_OF_SIZES = (torch.arange, torch.empty, torch.ones, torch.zeros)
_METHODS_OF_SIZES = ("expand", "new_empty", "new_ones", "new_zeros", "repeat", "reshape", "view")

_reads = WeakIdKeyDictionary()


def reads_of_lengths(output: Any) -> int:
    """How often the frame has read a value in this way. Its graph's nodes do not show that."""
    count: int = _reads.get(output, 0)
    return count


@contextlib.contextmanager
def longest_lengths_are_inputs() -> Iterator[None]:
    def call_function(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        takes_sizes = any(function.value is each for each in _FUNCTIONS_OF_SIZES)
        return original(function, tx, [_as_size(tx, x) for x in args] if takes_sizes else args, kwargs)

    def call_method(original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "item" and not args and (size := _as_size(tx, tensor)) is not tensor:
            return size
        return original(
            tensor, tx, name, [_as_size(tx, x) for x in args] if name in _METHODS_OF_SIZES else args, kwargs
        )

    with (
        around(variables.TorchInGraphFunctionVariable, "call_function", call_function),
        around(variables.TensorVariable, "call_method", call_method),
    ):
        yield


def _as_size(tx: Any, variable: Any) -> Any:
    """The integer that `variable` holds, if it is the maximum of an input. Otherwise `variable`."""
    if type(given := known(variable)) is variables.TupleVariable and given.source is None:
        return variables.TupleVariable([_as_size(tx, item) for item in given.items])
    if type(given) is not variables.TensorVariable or (source := _source_of_lengths(tx.output, given)) is None:
        return variable
    longest = int(source_value(tx.output, source).max())
    for method in ("max", "item"):
        source = CallFunctionNoArgsSource(AttrSource(source, method))
    _reads[tx.output] = reads_of_lengths(tx.output) + 1
    return VariableBuilder(tx, source).wrap_symint(longest, dynamism=DimDynamic.DYNAMIC)


def _source_of_lengths(output: Any, maximum: Any) -> Any:
    node = maximum.as_proxy().node
    is_maximum = (node.op, node.target) in (("call_method", "max"), ("call_function", torch.max))
    if not (is_maximum and len(node.args) == 1 and not node.kwargs and output.is_root_tracer()):
        return None
    lengths = node.args[0]
    source = lengths.op == "placeholder" and lengths.meta["grapharg"].source
    if not (source and maximum.dtype in _LENGTH_TYPES and is_found_from_frame(source)):
        return None
    # Any input of the same type may share its memory.
    values = (each.meta.get("example_value") for each in (node, *output.graph.find_nodes(op="placeholder")))
    is_changed = any(x._version for x in values if isinstance(x, torch.Tensor) and x.dtype is maximum.dtype)
    return source if not is_changed and type(source_value(output, source)) is torch.Tensor else None
