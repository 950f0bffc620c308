"""The globals of Python's library and of torch, which Dynamo takes to be as they were made."""

import contextlib
import copy
import functools
import sys
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any
from unittest.mock import patch

from torch._dynamo import symbolic_convert, trace_rules, variables
from torch.fx.experimental import proxy_tensor

from ort_strategy.source_files import is_library
from ort_strategy.torch_compat.names import Patch, around


def standard_library_guarded() -> Patch:
    """Dynamo guards nothing that its functions read from their globals, such as the environment in `os.getenv`.

    Two stay so. Their globals are registries that imports fill, and a guard on one would fit no other process.
    """
    return patch.object(symbolic_convert, "is_stdlib", lambda module: module is copy or module is warnings)


def patched_functions_inlined() -> Patch:
    """A graph calls torch's functions by name, so a patch that calls the function it replaces would apply twice.

    Neither is kept whole. A built-in one cannot be inlined, and breaks the graph.
    """

    def look_up(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        rule = original(function, *args, **kwargs)
        if rule is not variables.TorchInGraphFunctionVariable or not any(map(_is_patch, (function, _named(function)))):
            return rule
        return variables.UserFunctionVariable if type(function) is FunctionType else variables.SkipFunctionVariable

    return around(trace_rules, "_lookup_inner", look_up)


def patched_methods_called_once() -> Patch:
    """The mode by which `make_fx` labels nodes is handed each method by its name, and would call a patch again."""
    return patch.object(proxy_tensor, "TorchFunctionMetadataMode", lambda tracer: contextlib.nullcontext())


def _named(function: Any) -> Any:
    """What now has its name in its module."""
    return getattr(sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", ""), None)


def _is_patch(item: Any) -> bool:
    if isinstance(item, functools.partial):
        return True
    code = getattr(item if type(item) is FunctionType else type(item).__call__, "__code__", None)
    # What marks a function of torch's as deprecated can come from typing_extensions.
    return code is not None and not is_library(code.co_filename) and not hasattr(item, "__deprecated__")
