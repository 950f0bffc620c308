"""The calls that Dynamo makes itself while it traces."""

import builtins
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables import functions

from ort_strategy.torch_compat.dynamo import is_literal, known
from ort_strategy.torch_compat.names import around

Query = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A call that Dynamo makes itself, and whose result it takes for a constant without a guard."""


@contextlib.contextmanager
def recording_queries(queries: list[Query | None]) -> Iterator[None]:
    """Such as the rank of the process. None stands for one that could not be made again."""

    def note(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if all(x.is_python_constant() for x in (*args, *kwargs.values())):
            constants = {name: x.as_python_constant() for name, x in kwargs.items()}
            queries.append((function, tuple(x.as_python_constant() for x in args), constants))
        else:
            queries.append(None)

    def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        nodes, result = len(tx.output.graph.nodes), original(function, tx, args, kwargs)
        is_answer = len(tx.output.graph.nodes) == nodes and _is_constant(result)
        is_distributed = str(getattr(function.value, "__module__", "")).startswith("torch.distributed")
        # What is asked of a tensor or another object follows from the guards on that.
        if is_answer and (is_distributed or all(map(_is_constant, (*args, *kwargs.values())))):
            note(function.value, args, kwargs)
        return result

    def call_marked(original: Callable[..., Any], tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        note(function, args, kwargs)
        return original(tx, function, name, args, kwargs)

    def call_cached(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo traces what `functools.cache` wraps, but eager would get what the cache holds."""
        result = original(function, tx, args, kwargs)
        are_constants = all(x.is_python_constant() for x in (result, *args, *kwargs.values()))
        if hasattr(function.wrapper_obj, "cache_info") and are_constants:
            note(function.wrapper_obj, args, kwargs)
        return result

    def has_attribute(original: Callable[..., Any], module: Any, tx: Any, name: str) -> Any:
        queries.append((builtins.hasattr, (module.value, name), {}))
        return original(module, tx, name)

    with (
        around(variables.TorchInGraphFunctionVariable, "call_function", call_torch),
        around(functions, "invoke_and_store_as_constant", call_marked),
        around(functions.WrapperUserFunctionVariable, "call_function", call_cached),
        around(variables.PythonModuleVariable, "call_obj_hasattr", has_attribute),
    ):
        yield


def _is_constant(variable: Any) -> bool:
    """One other than None, which is what a call with an effect gives. A lazy variable was not read."""
    variable = known(variable)
    if issubclass(type(variable), variables.BaseListVariable):
        return all(map(_is_constant, variable.items))
    return is_literal(variable) and variable.value is not None
