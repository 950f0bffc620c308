"""The longest of a batch's lengths, as in `torch.arange(lengths.max())` or `int(lengths.max())`.

Python needs its value, which would end the graph. If `lengths` is one of the graph's inputs, that value is known before
the graph runs. So it becomes an input too, with guards like those of any size.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.torch_compat.dynamo import is_found_from_frame, known, source_value
from ort_strategy.torch_compat.names import around
from ort_strategy.torch_compat.private import (
    OperatorBase,
    OpOverloadPacket,
    OutputGraph,
    TensorifyScalarRestartAnalysis,
)

_LENGTH_TYPES = (torch.int64, torch.int32)
_FUNCTIONS_OF_SIZES = (torch.arange, torch.empty, torch.ones, torch.zeros)
_METHODS_OF_SIZES = ("expand", "new_empty", "new_ones", "new_zeros", "repeat", "reshape", "view")

_reads = WeakIdKeyDictionary()


def lengths_read(output: Any) -> list[torch.SymInt]:
    """One for each time that the frame has read a value in this way. Its graph's nodes do not show that."""
    reads: list[torch.SymInt] = _reads.setdefault(output, [])
    return reads


@contextlib.contextmanager
def longest_lengths_are_inputs() -> Iterator[None]:
    stays_symbolic = True

    def call_function(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if stays_symbolic and any(function.value is each for each in _FUNCTIONS_OF_SIZES):
            args = [_as_size(tx, x) for x in args]
        return original(function, tx, args, kwargs)

    def call_method(original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if stays_symbolic and name == "item" and not args and (size := _as_size(tx, tensor)) is not tensor:
            return size
        if stays_symbolic and name in _METHODS_OF_SIZES:
            args = [_as_size(tx, x) for x in args]
        return original(tensor, tx, name, args, kwargs)

    def end_graph(original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        """A loop over a length fixes it, and each value would be an export. A graph break is then the lesser cost."""
        nonlocal stays_symbolic
        if any(length.node.expr.is_number for length in lengths_read(output)):
            stays_symbolic = False
            raise TensorifyScalarRestartAnalysis  # The one kind that lets the next trace take another path.
        return original(output, *args, **kwargs)

    with (
        around(variables.TorchInGraphFunctionVariable, "call_function", call_function),
        around(variables.TensorVariable, "call_method", call_method),
        around(OutputGraph, "compile_subgraph", end_graph),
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
    size: Any = VariableBuilder(tx, source).wrap_symint(longest, dynamism=DimDynamic.DYNAMIC)
    lengths_read(tx.output).append(size.sym_num)
    return size


def _source_of_lengths(output: Any, maximum: Any) -> Any:
    node = maximum.as_proxy().node
    is_maximum = (node.op, node.target) in (("call_method", "max"), ("call_function", torch.max))
    if not (is_maximum and len(node.args) == 1 and not node.kwargs and output.is_root_tracer()):
        return None
    lengths = node.args[0]
    source = lengths.op == "placeholder" and lengths.meta["grapharg"].source
    if not (source and maximum.dtype in _LENGTH_TYPES and is_found_from_frame(source)):
        return None
    # Any other input may share its memory.
    may_have_changed = any(_may_have_changed(each, is_given=each is node) for each in output.graph.nodes)
    return source if not may_have_changed and type(source_value(output, source)) is torch.Tensor else None


def _may_have_changed(node: fx.Node, is_given: bool) -> bool:
    """Of a tensor of integers. Its version misses a write through `.data`, and those of some operators."""
    x = node.meta.get("example_value")
    if not isinstance(x, torch.Tensor) or x.is_floating_point():
        return False
    return bool((is_given or node.op == "placeholder") and x._version) or not all(map(_is_plain_call, node.users))


def _is_plain_call(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    is_stock = node.op == "call_method" or package in ("torch", "_operator")
    is_opaque = isinstance(node.target, OperatorBase | OpOverloadPacket)
    return is_stock and not (is_opaque or name.startswith("_") or name.endswith("_"))
