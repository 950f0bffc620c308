"""A guard on which of a frame's objects are one and the same. Dynamo has one for yes, and none for no.

Python asks in many ways: by `is`, by `==`, by a key, or by changing one object and then reading another.
"""

import re
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ort_strategy.torch_compat.dynamo import is_found_from_frame
from ort_strategy.torch_compat.guard_facts import has_identity
from ort_strategy.torch_compat.private import (
    GlobalStateSource,
    Guard,
    GuardBuilder,
    OutputGraph,
    Source,
    install_no_tensor_aliasing_guard,
    install_object_aliasing_guard,
)
from ort_strategy.torch_compat.sources import MISSING, Values

SHARED_OBJECT = "an object is now in two places, or no longer is"

# Dynamo guards on which of these it has, or on their items.
_SETTLED = Tensor, tuple, type, BuiltinFunctionType, CellType, FunctionType, ModuleType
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
    """Dynamo's guards on tensors compare only addresses, so they serve other objects too."""
    objects, manager_of = dict(_guarded_objects(builder)), builder.get_guard_manager_from_source
    firsts: dict[int, Source] = {}
    for source, value in objects.items():
        if manager_of(first := firsts.setdefault(id(value), source)) is not manager_of(source):
            install_object_aliasing_guard(manager_of(first), manager_of(source), [SHARED_OBJECT], None)
    if len(others := [manager_of(x) for x in firsts.values() if not isinstance(objects[x], dict)]) > 1:
        install_no_tensor_aliasing_guard(others, [], [SHARED_OBJECT], None)
    # The manager of a dictionary may refuse that one.
    if len(identities := [f"id({x.name})" for x in firsts.values() if isinstance(objects[x], dict)]) > 1:
        condition = f"len({{{', '.join(identities)}}}) == {len(identities)}"
        builder.add_python_lambda_leaf_guard_to_root([condition], [SHARED_OBJECT])


def _guarded_objects(builder: GuardBuilder) -> Iterator[tuple[Source, Any]]:
    """Not those that are made afresh at each look, as a bound method is."""
    assert builder.check_fn_manager.output_graph is not None
    values, again = (Values(builder.scope["L"], builder.scope["G"]) for _ in range(2))
    sources = {each.name: each.originating_source for each in builder.check_fn_manager.output_graph.guards}
    for name, source in sources.items():
        may_count = is_found_from_frame(source) and not _MODULES_TABLE.search(name)
        if may_count and _needs_guard(values[source]) and values[source] is again[source]:
            yield source, values[source]


def _needs_guard(value: Any) -> bool:
    return value is not MISSING and has_identity(value) and not issubclass(type(value), _SETTLED)
