"""A guard on which objects are one and the same, among those where that decides what a frame does.

Dynamo has a guard for yes, and none for no. Objects that are only read stay free to be either.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from types import CellType
from typing import Any

from ort_strategy.torch_compat.dynamo import is_found_from_frame
from ort_strategy.torch_compat.guard_facts import which_is_which
from ort_strategy.torch_compat.guards import identity_counts
from ort_strategy.torch_compat.private import GlobalStateSource, Guard, GuardBuilder, OutputGraph, closure_variables

SHARED_OBJECTS = "objects became one, or one became two"

_MODULES_OWN = re.compile(r"(\._(modules|parameters|buffers|\w*hooks\w*)|__dict__)$|\._modules\[[^]]*\]$")


def aliasing_guards(output: OutputGraph) -> Iterator[Guard]:
    """If the frame changes an object, the graph still reads all others of its type as they were before."""
    effects, by_type = output.side_effects, defaultdict(list)
    for value in effects.keepalive:
        variable: Any = effects.id_to_variable.get(id(value))
        source = variable and variable.source
        if is_found_from_frame(source) and not _MODULES_OWN.search(source.name) and not isinstance(value, CellType):
            by_type[type(value)].append(variable)
    for alike in by_type.values():
        if len(alike) > 1 and any(map(effects.is_modified, alike)):
            yield from (variable.source.make_guard(identity_counts) for variable in alike)
    yield GlobalStateSource().make_guard(_guard_aliasing)


def _guard_aliasing(builder: GuardBuilder, guard: Guard) -> None:
    assert builder.check_fn_manager.output_graph is not None
    names_by_type = defaultdict(list)
    for each in builder.check_fn_manager.output_graph.guards:
        if each.create_fn is identity_counts:
            names_by_type[type(builder.get(each))].append(each.name)
    for kind, names in names_by_type.items():
        if len(names) > 1:
            _keep_apart(builder, names, f"two {kind.__name__} {SHARED_OBJECTS}")


def _keep_apart(builder: GuardBuilder, names: list[str], failure: str) -> None:
    # Dynamo names a source by the expression that finds it.
    find = eval(f"lambda L: ({', '.join(names)})", {**closure_variables(), "G": builder.scope["G"]})
    now = which_is_which(find(builder.scope["L"]))
    root: Any = builder.guard_manager.root
    # An epilogue follows the guards which make sure that the objects are there.
    root.add_epilogue_lambda_guard(lambda scope: which_is_which(find(scope)) == now, [failure], None)
