"""Python that would mean something else once Dynamo had traced it. Most of it ends the graph, and so runs as it is."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.misc import RandomClassVariable, RandomVariable

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import Patch, around
from ort_strategy.torch_compat.private import are_functorch_transforms_active


@contextlib.contextmanager
def python_draws_its_own_numbers() -> Iterator[None]:
    """Dynamo would draw ahead of the graph, and start a `Random` from the same state on every call."""
    with (
        patch.object(variables.UserDefinedObjectVariable, "is_supported_random", lambda _: False),
        patch.object(RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False)),
        patch.object(RandomClassVariable, "call_function", lambda *_: break_graph("A new random.Random")),
    ):
        yield


@contextlib.contextmanager
def generators_not_rewound() -> Iterator[None]:
    """Tracing draws nothing, yet it puts each generator back afterwards. Other threads would repeat their draws."""
    thread = threading.get_ident()

    def unless_tracing(original: Callable[..., None], *arguments: Any) -> None:
        if threading.get_ident() != thread:
            original(*arguments)

    with around(torch.random, "set_rng_state", unless_tracing), around(torch.cuda, "set_rng_state", unless_tracing):
        yield


def deques_keep_their_bound() -> Patch:
    def wrap(original: Callable[..., Any], builder: VariableBuilder, value: Any) -> Any:
        variable = original(builder, value)
        if type(value) is deque:
            install_guard(AttrSource(builder.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
            variable.maxlen = variables.ConstantVariable.create(value.maxlen)
        return variable

    return around(VariableBuilder, "_wrap", wrap)


def cached_functions_keep_their_results() -> Patch:
    """Dynamo passes over `functools.cache`. That is harmless only if the result is as good as any equal one."""

    def call(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(function.wrapper_obj, "cache_info"):
            return original(function, tx, args, kwargs)
        nodes = len(tx.output.graph.nodes)
        with patch("torch._dynamo.utils.warn_once"):
            result = original(function, tx, args, kwargs)
        is_mutable = isinstance(result, (variables.ListVariable, variables.ConstDictVariable, variables.TensorVariable))
        if len(tx.output.graph.nodes) > nodes or (is_mutable and result.source is None):
            break_graph("A cached function makes a tensor, a list or a dict")
        return result

    return around(WrapperUserFunctionVariable, "call_function", call)


def functions_keep_their_backward() -> Patch:
    """Under a transform such as `torch.func.grad`, Dynamo would differentiate the forward of a custom Function."""

    def apply(original: Callable[..., Any], *arguments: Any) -> Any:
        if are_functorch_transforms_active():
            break_graph("An autograd.Function under a torch.func transform")
        return original(*arguments)

    return around(variables.misc.AutogradFunctionVariable, "call_apply", apply)


@contextlib.contextmanager
def legacy_constructors_take_sizes() -> Iterator[None]:
    """`torch.Tensor(x.size())` has that shape. Dynamo would pass a tuple, which is taken as the data."""

    def call(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_constructor = function.value is torch.Tensor or isinstance(function.value, type(torch.FloatTensor))
        if is_constructor and len(args) == 1 and isinstance(size := args[0].realize(), SizeVariable):
            args = size.items or break_graph("A legacy constructor is given an empty size")
        return original(function, tx, args, kwargs)

    with (
        around(variables.TorchInGraphFunctionVariable, "call_function", call),
        around(variables.UserDefinedClassVariable, "call_function", call),
    ):
        yield
