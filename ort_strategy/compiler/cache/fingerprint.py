"""Digests objects by what they are and do, so that equal ones agree between processes.

A pickle names a function. This follows its code, and whatever that code refers to.
"""

import builtins
import dis
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch

from ort_strategy.closures import enclosed_by
from ort_strategy.compiler.cache.operators import is_operator, operator_definition
from ort_strategy.errors import Uncacheable
from ort_strategy.torch_compat.guard_facts import LITERALS

# These are known by their version, which the key holds.
_LIBRARIES = {"torch", "ort_strategy", "numpy", "sympy", "onnx", "onnx_ir"}
_STANDARD = {"abc", "builtins", "collections", "contextlib", "copyreg", "dataclasses", "enum", "functools"}
_STANDARD |= {"_functools", "_operator", "itertools", "math", "numbers", "operator", "pathlib", "types", "typing"}
_STANDARD |= {"reprlib"}  # From Python 3.13, it wraps the `__repr__` of a dataclass.
_TRUSTED = _LIBRARIES | _STANDARD
_OPEN_ENDED = {"__import__", "eval", "exec", "globals", "input", "open"}
# The ways in which those libraries read a file.
_READERS = {"from_file", "fromfile", "genfromtxt", "load", "load_model", "load_tensor", "loadtxt", "memmap", "open"}
_READERS |= {"read_bytes", "read_text"}

CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__firstlineno__", "__dataclass_fields__", "__dataclass_params__"}
CLASS_BOOKKEEPING |= {"__slotnames__", "_abc_impl", "_autograd_function_id", "_backward_cls"}
_MADE_AT_RUN_TIME = 1 << 9  # CPython's flag for a heap type.
_MAX_ELEMENTS = 2**20
_MAX_OBJECTS = 20_000


def fingerprint(item: object) -> str:
    """Raises `Uncacheable` if something that `item` depends on cannot be seen."""
    walk = _Walk()
    walk.add(item)
    return walk.digest.hexdigest()


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.blake2b(digest_size=16)
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, item: Any) -> None:
        kind = type(item)
        if kind in LITERALS:
            self._write(repr(item))
        elif kind in (tuple, list, dict):
            self._write(f"{kind.__name__} of {len(item)}")
            for part in item.items() if kind is dict else item:
                self.add(part)
        elif kind in (set, frozenset):
            self.add(("set", sorted(map(fingerprint, item))))
        elif isinstance(item, sympy.Basic):
            self._write(_spelling(item))
        elif id(item) in self._seen:
            self._write(f"object {self._seen[id(item)][0]}")
        elif len(self._seen) > _MAX_OBJECTS:
            raise Uncacheable("its code refers to too many objects")
        else:
            self._seen[id(item)] = len(self._seen), item
            self.add(_parts(item))

    def _write(self, text: str) -> None:
        self.digest.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))


_spelling = functools.lru_cache(maxsize=1024, typed=True)(sympy.srepr)


def _parts(item: Any) -> Any:
    if is_operator(item):
        return operator_definition(item)
    match item:
        case types.FunctionType():
            return _function_parts(item)
        case types.CodeType():
            layout = item.co_argcount, item.co_posonlyargcount, item.co_kwonlyargcount, item.co_flags
            return item.co_code, item.co_exceptiontable, item.co_consts, item.co_names, item.co_varnames, layout
        case types.MethodType():
            return item.__func__, item.__self__
        case staticmethod() | classmethod():
            return type(item), item.__func__
        case property():
            return item.fget, item.fset
        case type():
            return _class_parts(item)
        case types.BuiltinFunctionType():
            return _built_in_parts(item)
        case types.MethodDescriptorType() | types.WrapperDescriptorType() | types.MemberDescriptorType():
            return item.__objclass__, item.__name__
        case torch.Tensor() if type(item) in (torch.Tensor, torch.nn.Parameter) and item.numel() <= _MAX_ELEMENTS:
            content = item.detach().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
            return item.dtype, item.device, item.shape, item.stride(), item.requires_grad, content.numpy().tobytes()
        case enum.Enum():
            return type(item), item.name, item.value
        case types.ModuleType() | torch.Tensor():
            raise Uncacheable(f"its code refers to a whole {type(item).__name__}")
    if hasattr(item, "cache_info") and hasattr(item, "__wrapped__"):
        return item.__wrapped__
    reduced = item.__reduce_ex__(4)
    if isinstance(reduced, str):
        return _trusted_name(getattr(item, "__module__", None) or type(item).__module__, reduced)
    # A class of the user's may leave out of its pickle what its methods still read.
    attributes = None if _is_trusted(type(item).__module__) else getattr(item, "__dict__", None)
    return type(item), attributes, [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED and not module.startswith("torch._dynamo")


def _is_known_by_name(item: Any) -> bool:
    """A name alone proves nothing: a wrapper borrows one, and a class made at run time may claim any module."""
    found: Any = sys.modules.get(item.__module__)
    for name in item.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is item and _is_trusted(item.__module__)


def _trusted_name(module: str, name: str) -> str:
    if not _is_trusted(module) or (module == "builtins" and name in _OPEN_ENDED) or name in _READERS:
        raise Uncacheable(f"its code refers to {module}.{name}")
    return f"{module}.{name}"


def _built_in_parts(function: types.BuiltinFunctionType) -> Any:
    if function.__module__ is None:
        return function.__self__, function.__name__
    return _trusted_name(function.__module__, function.__name__)


def _class_parts(kind: type) -> Any:
    if _is_known_by_name(kind) or (_is_trusted(kind.__module__) and not kind.__flags__ & _MADE_AT_RUN_TIME):
        return kind.__module__, kind.__qualname__
    members = {name: member for name, member in vars(kind).items() if name not in CLASS_BOOKKEEPING}
    return kind.__qualname__, kind.__bases__, members


def _function_parts(function: types.FunctionType) -> Any:
    code, home = function.__code__, function.__globals__.get("__name__", "")
    if reader := _READERS.intersection([code.co_name] if _is_trusted(home) else code.co_names):
        raise Uncacheable(f"{code.co_qualname} may read a file with {reader.pop()}")
    if _is_trusted(home) and _is_known_by_name(function):
        return function.__module__, function.__qualname__
    enclosed = enclosed_by(function)
    defaults = function.__defaults__, function.__kwdefaults__
    if _is_trusted(home):
        return home, code.co_qualname, code.co_firstlineno, defaults, enclosed
    scope = {"LOAD_GLOBAL": vars(builtins) | function.__globals__, "LOAD_DEREF": enclosed}
    return code, defaults, vars(function), list(_referents(code, scope))


def _referents(code: types.CodeType, scope: Mapping[str, Mapping[str, Any]]) -> Iterator[Any]:
    """What `code` loads from outside itself. Of a module, that is only the attributes that it names."""
    found: list[Any] = []
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and found and isinstance(found[0], types.ModuleType):
            found = [getattr(found[0], name)]
            continue
        yield from found
        found = [scope[operation][name]] if name.__class__ is str and name in scope.get(operation, ()) else []
        if operation in ("IMPORT_NAME", "LOAD_NAME"):
            raise Uncacheable(f"{code.co_qualname} has an import or a class inside it")
        if isinstance(name, types.CodeType):
            yield from _referents(name, scope)
