"""What each kind of guard asks of a value. Dynamo traces two frames alike if their guards find the same facts."""

import builtins
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._guards import Guard, Source

from ort_strategy.torch_compat.modules import has_no_hooks
from ort_strategy.torch_compat.sources import MISSING, Values

Reader = Callable[..., Any]
"""Takes the value, and the keywords of the guard."""

LITERALS = {bool, int, float, complex, str, bytes, range, type(None), type(...), torch.dtype, torch.device}
LITERALS |= {torch.layout, torch.memory_format}


class UnknownGuard(Exception):
    """What a guard asks is not known here."""


class Same:
    """A fact that only this very object satisfies."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def constant(value: Any) -> Any:
    """Its text tells 1 from 1.0, and NaN equals itself there."""
    if type(value) in LITERALS:
        return repr(value)
    if type(value) in (tuple, list, torch.Size):
        return type(value).__name__, *map(constant, value)
    return Same(value)


def has_identity(value: Any) -> bool:
    """False for a constant. Whether two equal ones are the same object is up to the interpreter."""
    return type(value) not in LITERALS and type(value) is not tuple


def which_is_which(objects: Iterable[Any]) -> list[int]:
    """A number for each, which only the same object shares."""
    numbers: dict[int, int] = {}
    return [numbers.setdefault(id(x), len(numbers)) for x in objects]


def surroundings(function: FunctionType) -> tuple[Any, ...]:
    """Dynamo has no guard on the attributes that a function lacks, nor on the built-in names that its module hides."""
    attributes = tuple(name for name in vars(function) if "dynamo" not in name)  # torch adds those as it goes.
    return attributes, hidden_builtins(function.__globals__), marks(function)


def marks(function: Any) -> tuple[bool, ...]:
    """What the user has told Dynamo to do with it."""
    lists = trace_rules.is_callable_allowed, trace_rules.is_callable_disallowed, trace_rules.is_nonstrict_trace_callable
    return *(has(function) for has in lists), "_dynamo_marked_constant" in getattr(function, "__dict__", ())


def hidden_builtins(scope: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(name for name in vars(builtins) if name in scope and name != "_")


def _keys(mapping: Any) -> Any:
    return constant(list(dict.keys(mapping) if isinstance(mapping, dict) else mapping.keys()))


def _tensor(x: torch.Tensor, **_: Any) -> Any:
    """Its guard has sizes and strides of its own, some of which may vary."""
    return repr((x.dtype, x.device, x.requires_grad, x.ndim, torch._C._dispatch_keys(x).raw_repr()))


_READERS_BY_KINDS: dict[str, Reader] = {
    "TYPE_MATCH NOT_NONE_MATCH WEAKREF_ALIVE identity_counts": lambda x, **_: None,
    "ID_MATCH FUNCTION_MATCH CLASS_MATCH MODULE_MATCH BUILTIN_MATCH NN_MODULE": lambda x, **_: Same(x),
    "CLOSURE_MATCH": lambda x: (Same(x.__code__), surroundings(x)) if type(x) is FunctionType else Same(x),
    "EQUALS_MATCH CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH BOOL_MATCH NONE_MATCH": lambda x, **_: constant(x),
    # Before 2.12, its source is the attribute itself.
    "HASATTR": lambda x, attr=None: attr and hasattr(x, attr),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda x, attr: attr in vars(x),
    "DICT_CONTAINS DICT_NOT_CONTAINS": lambda x, key, **_: dict.__contains__(x, key),
    "SET_CONTAINS SET_NOT_CONTAINS": lambda x, key, **_: key in x,
    "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT": len,
    "no_hooks": has_no_hooks,
    "DICT_KEYS_MATCH MAPPING_KEYS_CHECK": _keys,
    "DICT_VERSION": lambda x: constant(list(x.items())),
    "DUPLICATE_INPUT": lambda x, source_b: x is source_b,
    "TENSOR_MATCH": _tensor,
}
_READERS = {kind: reader for kinds, reader in _READERS_BY_KINDS.items() for kind in kinds.split()}


def fact(guard: Guard, values: Values, own_readers: Mapping[Any, Reader] = {}) -> Any:
    """`own_readers` are for the functions that build guards of the package's own."""
    value, create = values[guard.originating_source], guard.create_fn
    function, given = (create.func, create.keywords) if isinstance(create, functools.partial) else (create, {})
    keywords = {name: values[x] if isinstance(x, Source) else x for name, x in given.items()}
    if function not in own_readers and function.__name__ not in _READERS:
        raise UnknownGuard(function.__name__)
    reader = own_readers.get(function) or _READERS[function.__name__]
    if not _takes(reader, tuple(keywords)):
        raise UnknownGuard(f"{function.__name__} with {', '.join(keywords)}")
    if value is MISSING:
        return "missing"
    try:
        found = reader(value, **keywords)
    except (AttributeError, TypeError):
        return "of another type"
    return found if function in own_readers else (Same(type(value)), found)


@functools.cache
def _takes(reader: Reader, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(reader).bind(None, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
