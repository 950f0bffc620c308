"""A guard on which of a frame's objects are one and the same. Dynamo has one for yes, and none for no.

Python asks in many ways: by `is`, by `==`, by a key, or by changing one object and then reading another.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from ort_strategy.torch_compat.dynamo import is_found_from_frame
from ort_strategy.torch_compat.guard_facts import has_identity, which_is_which
from ort_strategy.torch_compat.private import GlobalStateSource, Guard, GuardBuilder, OutputGraph, closure_variables
from ort_strategy.torch_compat.sources import MISSING, Values

SHARED_OBJECT = "an object is now in two places, or no longer is"

# Dynamo guards on which of these it has, or they are made afresh for each look.
_SETTLED = Tensor, type, BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
_MODULES_TABLE = re.compile(r"(\._(modules|parameters|buffers|\w*hooks\w*)|__dict__)$")


def aliasing_guards(output: OutputGraph) -> Iterator[Guard]:
    """It covers the objects that have any guard, so each that the frame changes gets one."""
    effects = output.side_effects
    for value in effects.keepalive:
        variable: Any = effects.id_to_variable.get(id(value))
        if variable and is_found_from_frame(variable.source) and _needs_guard(value) and effects.is_modified(variable):
            yield variable.source.make_guard(GuardBuilder.TYPE_MATCH)
    yield GlobalStateSource().make_guard(_guard_aliasing)


def _guard_aliasing(builder: GuardBuilder, guard: Guard) -> None:
    """Only objects of one type can become one."""
    assert builder.check_fn_manager.output_graph is not None
    values = Values(builder.scope["L"], builder.scope["G"])
    by_type: defaultdict[type, list[str]] = defaultdict(list)
    guarded = {each.name: each.originating_source for each in builder.check_fn_manager.output_graph.guards}
    for name, source in guarded.items():
        if is_found_from_frame(source) and not _MODULES_TABLE.search(name) and _needs_guard(values[source]):
            by_type[type(values[source])].append(name)
    if names := [name for alike in by_type.values() if len(alike) > 1 for name in alike]:
        # Dynamo names a source by the expression that finds it.
        find = eval(f"lambda L: ({', '.join(names)})", {**closure_variables(), "G": builder.scope["G"]})
        now = which_is_which(find(builder.scope["L"]))
        # After all others, which make sure that the objects are there.
        root: Any = builder.guard_manager.root
        root.add_epilogue_lambda_guard(lambda scope: which_is_which(find(scope)) == now, [SHARED_OBJECT], None)


def _needs_guard(value: Any) -> bool:
    return value is not MISSING and has_identity(value) and not issubclass(type(value), _SETTLED)
