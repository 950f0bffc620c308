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
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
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
        if isinstance(value, deque) and type(value) is not deque:
            break_graph("A subclass of deque")
        variable = original(builder, value)
        if type(value) is deque:
            install_guard(AttrSource(builder.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
            variable.maxlen = variables.ConstantVariable.create(value.maxlen)
        return variable

    return around(VariableBuilder, "_wrap", wrap)


def deleted_weights_stay_in_python() -> Patch:
    """Dynamo loses a module's parameter that is deleted and then set again."""

    def call(original: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if builtin.fn is delattr and isinstance(module := args[0].realize(), variables.UnspecializedNNModuleVariable):
            name = args[1].as_python_constant() if args[1].is_python_constant() else None
            if any(name in vars(module.value).get(table, ()) for table in ("_parameters", "_buffers", "_modules")):
                break_graph("A module's parameter, buffer or child is deleted")
        return original(builtin, tx, args, kwargs)

    return around(variables.BuiltinVariable, "call_function", call)


def cached_functions_keep_their_results() -> Patch:
    """Dynamo passes over `functools.cache`. That is harmless only if the result is as good as any equal one."""

    def call(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(function.wrapper_obj, "cache_info"):
            return original(function, tx, args, kwargs)
        nodes = len(tx.output.graph.nodes)
        with patch("torch._dynamo.utils.warn_once"):
            result = original(function, tx, args, kwargs)
        if len(tx.output.graph.nodes) > nodes or not _is_as_cached(result, function.wrapper_obj, args, kwargs):
            break_graph("A cached function makes an object, or would now give another result")
        return result

    return around(WrapperUserFunctionVariable, "call_function", call)


def _is_as_cached(result: Any, cached: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Asking the cache also fills it, as eager's call would."""
    if not (result.is_python_constant() and _is_immutable(value := result.as_python_constant())):
        # A number that varies may come only from the arguments.
        if _is_made_of_numbers(result):
            return any(isinstance(x.realize(), variables.SymNodeVariable) for x in (*args, *kwargs.values()))
        return result.source is not None and not isinstance(result, variables.TensorVariable)
    given = [x.realize() for x in (*args, *kwargs.values())]
    if not all(
        x.is_python_constant() or (x.source and isinstance(x, variables.UserDefinedObjectVariable)) for x in given
    ):
        return True
    real = [x.as_python_constant() if x.is_python_constant() else x.value for x in given]
    return bool(cached(*real[: len(args)], **dict(zip(kwargs, real[len(args) :], strict=True))) == value)


def _is_immutable(value: object) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else type(value).__hash__ is not None


def _is_made_of_numbers(variable: Any) -> bool:
    if isinstance(variable, variables.TupleVariable):
        return all(map(_is_made_of_numbers, variable.items))
    return isinstance(variable, variables.ConstantVariable | variables.SymNodeVariable)


def reordering_stays_in_python() -> Patch:
    """Dynamo does not take `OrderedDict.move_to_end` for a change, and so never makes it."""

    def load(original: Callable[..., Any], tx: Any, name: Any) -> Any:
        if getattr(name, "argval", name) == "move_to_end":
            break_graph("OrderedDict.move_to_end")
        return original(tx, name)

    return around(InstructionTranslatorBase, "_load_attr", load)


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
