"""Describes the facts that guards find, so that they can be compared between processes.

A guard may ask for one very function or class. Another process has its own, which will do if it has the same code.
What that code reads has guards of its own, so unlike `fingerprint`, this follows no references.
"""

import abc
import contextvars
import enum
import functools
import hashlib
import logging
import marshal
import sys
import types
from typing import Any

from torch import nn

from ort_strategy.closures import enclosed_by
from ort_strategy.compiler.cache.fingerprint import CLASS_BOOKKEEPING, fingerprint
from ort_strategy.compiler.cache.operators import is_operator
from ort_strategy.torch_compat.guard_facts import LITERALS, Same, marks, surroundings

_DEEPEST_CONSTANT, _LONGEST_CONSTANT = 4, 64
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_BUILT_IN += (types.MemberDescriptorType, types.GetSetDescriptorType, types.ClassMethodDescriptorType)  # type: ignore[assignment]


class Identities:
    """Each object is described once, and then known by its number. So which is which is part of the digest."""

    def __init__(self) -> None:
        self.codes: set[types.CodeType] = set()
        self.classes: list[type] = []
        self._numbers: dict[Same, int] = {}
        self._descriptions: list[Any] = []

    def digest(self, facts: Any) -> str:
        """Raises `Uncacheable` if they name an object that cannot be described."""
        plain, abstract = self._plain(facts), [each for each in self.classes if type(each) is abc.ABCMeta]
        registered = [[issubclass(each, base) for each in self.classes] for base in abstract if _has_registry(base)]
        text = repr((plain, self._descriptions, registered))
        return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()

    def _plain(self, fact: Any) -> Any:
        if type(fact) is Same:
            return [self._number(fact)]
        return tuple(map(self._plain, fact)) if type(fact) in (tuple, list) else fact

    def _number(self, same: Same) -> int:
        if same not in self._numbers:
            self._numbers[same] = len(self._numbers)
            self._descriptions.append(self._describe(same.item))
        return self._numbers[same]

    def _describe(self, item: Any) -> Any:
        kind = type(item)
        if kind in LITERALS:
            return item
        if is_operator(item):
            return str(item)
        if kind is types.CodeType:
            return self._code(item)
        if kind is types.FunctionType:
            defaults = item.__defaults__, item.__kwdefaults__, surroundings(item)
            enclosed = [(name, self._member(x)) for name, x in enclosed_by(item).items()]
            return self._code(item.__code__), _release(item.__module__), self._member(defaults), enclosed
        if kind in (staticmethod, classmethod, property, functools.cached_property):
            return self._member(item)
        if issubclass(kind, type):
            self.classes.append(item)
            members = [(name, self._member(x)) for name, x in vars(item).items() if name not in CLASS_BOOKKEEPING]
            bases = self._plain([*map(Same, item.__bases__), Same(kind)])
            members.sort(key=lambda pair: pair[0])
            return item.__qualname__, _release(item.__module__), bases, members, marks(item)
        if issubclass(kind, types.ModuleType):
            return _release(item.__name__)
        if kind in _BUILT_IN:
            return item.__qualname__, _release(getattr(item, "__module__", None)), marks(item)
        if issubclass(kind, logging.Logger | contextvars.ContextVar | enum.Enum):
            return self._number(Same(kind)), item.name, self._member(getattr(item, "_value_", None))
        # Whatever Dynamo reads of a module has a guard. It may take any other object for a constant.
        return self._number(Same(kind)) if issubclass(kind, nn.Module) else fingerprint(item)

    def _member(self, member: Any, depth: int = 0) -> Any:
        """Of a class or a function. Dynamo has no guard on a method, on its absence, or on what it encloses."""
        kind = type(member)
        if kind in LITERALS:
            return member
        if kind in _BUILT_IN or is_operator(member):
            return self._describe(member)
        if issubclass(kind, types.FunctionType | type | enum.Enum | types.ModuleType):
            return [self._number(Same(member))]
        if kind in (set, frozenset):
            return sorted(repr(part) for part in member if type(part) in LITERALS)
        if kind in (tuple, list, dict) and depth < _DEEPEST_CONSTANT and len(member) <= _LONGEST_CONSTANT:
            return tuple(self._member(part, depth + 1) for part in (member.items() if kind is dict else member))
        if kind in (staticmethod, classmethod):
            return kind.__name__, self._member(member.__func__)
        if kind is property:
            return self._member(member.fget), self._member(member.fset)
        if kind is functools.cached_property:
            return kind.__name__, self._member(member.func)
        if kind is functools.partial:
            return self._member((member.func, member.args, member.keywords), depth + 1)
        fields = None if issubclass(kind, logging.Logger | nn.Module) else getattr(member, "__dict__", None)
        return kind.__qualname__, self._member(fields, depth + 1) if type(fields) is dict else None

    def _code(self, code: types.CodeType) -> str:
        digest, nested = _digest(code, code.co_filename)
        self.codes.update(nested)
        return digest


@functools.lru_cache(maxsize=8192)
def _digest(code: types.CodeType, file: str) -> tuple[str, list[types.CodeType]]:
    """With it, and all the code that it defines. Equal code objects may come from different files."""
    inner = [_digest(x, file) for x in code.co_consts if type(x) is types.CodeType]
    constants = [
        sorted(map(repr, x)) if type(x) is frozenset else x for x in code.co_consts if type(x) is not type(code)
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_firstlineno
    names = file, code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    parts = code.co_code, code.co_exceptiontable, code.co_linetable, repr(constants), [x for x, _ in inner]
    digest = hashlib.blake2b(marshal.dumps((counts, names, parts), 2), digest_size=16).hexdigest()
    return digest, [code, *(each for _, nested in inner for each in nested)]


def _has_registry(base: type) -> bool:
    """Whether any class has been made a virtual subclass of it."""
    return bool(abc._get_dump(base)[0])  # type: ignore[attr-defined]


def _release(module: object) -> tuple[str, str]:
    """The name of a module, and the version of its package."""
    package = sys.modules.get(str(module).partition(".")[0])
    return str(module), str(getattr(package, "__dict__", {}).get("__version__"))
