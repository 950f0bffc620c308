"""Faults and limits of tracing, mended while it converts one of our frames."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo.variables import TupleVariable
from torch._dynamo.variables.user_defined import UserDefinedTupleVariable
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import Patch, around, first_of, optional
from ort_strategy.torch_compat.private import OutputGraph


def tuples_keep_their_items() -> Patch:
    """Dynamo builds a subclass of tuple again from the iterator that it was made from, which tracing has used up.

    `PackedSequence._replace` would give an empty tuple.
    """

    def remember_items(
        original: Callable[..., None], self: UserDefinedTupleVariable, *args: Any, **kwargs: Any
    ) -> None:
        original(self, *args, **kwargs)
        if self.init_args and type(self) is UserDefinedTupleVariable:
            # Its items are in one of these, from 2.12 and before. The newest releases make it a tuple's variable.
            self.init_args = [TupleVariable(list(first_of(self, "_base_vt", "_tuple_vt", default=self).items))]

    return around(UserDefinedTupleVariable, "__init__", remember_items)


@optional
def convolutions_of_any_batch() -> Patch:
    """Asking which kernel would take a convolution ties a graph to batches of 16 or more, or of fewer.

    The answer only serves to tell the result's strides.
    """
    from torch._C import _select_conv_backend

    def select(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["input"]
        shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with shapes.suppress_guards() if shapes else contextlib.nullcontext():
            return _select_conv_backend(*args, **kwargs)

    return patch("torch._C._select_conv_backend", select)


def _with_contiguous_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    def contiguous_backward(ctx: Any, *gradients: Any) -> Any:
        return backward(ctx, *[None if x is None else x.contiguous() for x in gradients])

    return contiguous_backward


@optional
def functions_may_return_none() -> Patch:
    """If a custom backward reads a stride, Dynamo makes its gradients contiguous, and fails on those that are None."""
    name = "torch._dynamo._trace_wrapped_higher_order_op.autograd_function_backward_rewritten"
    return patch(name, _with_contiguous_gradients)


@optional
def triton_kernels_between_graphs() -> Patch:
    """Inside a pure graph, such a kernel would get a copy of each tensor that it writes to."""
    from torch._dynamo.variables.functions import TritonKernelVariable

    return patch.object(TritonKernelVariable, "call_function", lambda *_: break_graph("A Triton kernel"))


def unused_lookups_kept() -> Patch:
    """Dynamo drops `x[indices]` if nothing reads it, and with it the error for an index that is out of range."""

    def remove(original: Callable[..., None], output: OutputGraph, node: fx.Node) -> None:
        operands = [x.meta.get("example_value") for x in node.all_input_nodes]
        if node.target is not operator.getitem or sum(isinstance(x, torch.Tensor) for x in operands) < 2:
            original(output, node)

    def remove_unused(original: Callable[..., None], output: OutputGraph) -> None:
        with around(OutputGraph, "remove_node", remove):
            original(output)

    return around(OutputGraph, "remove_unused_graphargs", remove_unused)


@contextlib.contextmanager
def traces_released() -> Iterator[None]:
    """A trace's symbols and fake tensors hold each other through C++, where Python's collector cannot see the cycle."""
    made, thread = [], threading.get_ident()

    def note(original: Callable[..., None], shapes: ShapeEnv, *args: Any, **kwargs: Any) -> None:
        original(shapes, *args, **kwargs)
        if threading.get_ident() == thread:
            made.append(shapes)

    try:
        with around(ShapeEnv, "__init__", note):
            yield
    finally:
        while made:
            shapes = made.pop()
            shapes.tracked_fakes = None
            shapes.fake_tensor_cache.clear()


@optional
def no_advice_on_dynamos_settings() -> Patch:
    """It would print a traceback at the first `item()`. The report names that graph break, with a cure that works."""
    from torch._dynamo.variables import TensorVariable

    return patch.object(TensorVariable, "_warn_capture_scalar_outputs", staticmethod(lambda: None))


@optional
def scripts_isinstance_traced() -> Patch:
    """Dynamo refuses `torch.jit.isinstance`, which for a tensor is the built-in one."""
    from torch._dynamo.variables import BuiltinVariable, SkipFunctionVariable

    scripts = torch.jit.isinstance

    def call(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value is scripts and len(args) == 2 and getattr(args[1].realize(), "value", None) is torch.Tensor:
            return BuiltinVariable(isinstance).call_function(tx, args, kwargs)
        return original(function, tx, args, kwargs)

    return around(SkipFunctionVariable, "call_function", call)
