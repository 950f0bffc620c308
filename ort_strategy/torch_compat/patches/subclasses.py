"""Tracing a tensor of a subclass as a plain one."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo.variables import BuiltinVariable, TensorVariable, builder

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import around

_GETATTR = "var_getattr" if hasattr(TensorVariable, "var_getattr") else "tp_getattro_impl"  # From 2.14 on.


@contextlib.contextmanager
def traced_as_plain(classes: Collection[type]) -> Iterator[None]:
    """Dynamo then does not know which results are of these classes. So code that asks must end the graph."""

    def tells_apart(wanted: Any) -> bool:
        wanted = wanted.as_python_constant()
        return any(issubclass(each, wanted) != issubclass(torch.Tensor, wanted) for each in classes)

    def call_function(call: Callable[..., Any], builtin: BuiltinVariable, tx: Any, args: Any, kwargs: Any) -> Any:
        is_about_tensor = builtin.fn in (type, isinstance) and args and isinstance(args[0].realize(), TensorVariable)
        if is_about_tensor and (builtin.fn is type or not args[1].is_python_constant() or tells_apart(args[1])):
            _refuse(f"{builtin.fn.__name__}()")
        return call(builtin, tx, args, kwargs)

    def var_getattr(attribute: Callable[..., Any], tensor: TensorVariable, tx: Any, name: str) -> Any:
        if name in ("__class__", "__dict__") or not hasattr(torch.Tensor, name):
            _refuse(f".{name}")
        return attribute(tensor, tx, name)

    with (
        around(builder, "infer_subclass_type", lambda infer, x: None if type(x) in classes else infer(x)),
        around(BuiltinVariable, "call_function", call_function),
        around(TensorVariable, _GETATTR, var_getattr),
    ):
        yield


def _refuse(question: str) -> NoReturn:
    break_graph(f"{question} of what may be a tensor subclass")
