"""Guards on what Dynamo assumes without one."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from ort_strategy.torch_compat.modules import global_hook_tables
from ort_strategy.torch_compat.private import OutputGraph

GLOBAL_HOOKS = "a hook for all modules was added or removed"
METHOD_REPLACED = "a method of a class was replaced"

Check = Callable[[Any], bool]
"""It is given the frame's locals."""

_CODE = operator.attrgetter("__code__")


@dataclass(frozen=True)
class UnguardedAssumptions:
    methods: list[tuple[Any, str]]
    """Each class, and the name of a method that was traced for it."""

    @classmethod
    def of(cls, output: OutputGraph) -> "UnguardedAssumptions":
        return cls(_traced_methods(output))

    def checks(self) -> Iterator[tuple[str, Check]]:
        """That all stays as it is now. Each comes with what its failure means."""
        tables = global_hook_tables()
        hooks = [tuple(table) for table in tables]
        yield (
            GLOBAL_HOOKS,
            (lambda _: [tuple(table) for table in tables] == hooks) if any(hooks) else lambda _: not any(tables),
        )
        if self.methods:
            classes, names = map(list, zip(*self.methods, strict=True))
            functions = list(map(getattr, classes, names))
            yield METHOD_REPLACED, lambda _: list(map(getattr, classes, names, [None] * len(names))) == functions
            # IPython's autoreload keeps a function, and swaps its code.
            plain = list(dict.fromkeys(map(_function_of, functions)))
            codes = list(map(_CODE, plain))
            yield METHOD_REPLACED, lambda _: all(map(operator.is_, map(_CODE, plain), codes))


def _traced_methods(output: OutputGraph) -> list[tuple[type, str]]:
    """Each class, from an object's own up to the one that defines a method, could get another."""
    traced = set(output.tracing_context.traced_code)
    objects = output.side_effects.keepalive
    bases = {base for value in objects for base in (value if isinstance(value, type) else type(value)).__mro__}
    names = {
        base: [name for name, member in vars(base).items() if (each := _function_of(member)) and _CODE(each) in traced]
        for base in bases
    }
    inherited = {(each, name) for each in bases for base in each.__mro__ for name in names[base]}
    return [(each, name) for each, name in inherited if _function_of(getattr(each, name, None))]


def _function_of(member: Any) -> FunctionType | None:
    function: Any = member.fget if type(member) is property else member
    function = function.__func__ if type(function) in (staticmethod, classmethod, MethodType) else function
    return function if type(function) is FunctionType else None
