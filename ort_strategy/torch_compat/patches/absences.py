"""Python that asks whether a key, an attribute or a name exists. Dynamo would take it that none ever appears."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from ort_strategy.torch_compat.dynamo import break_graph, is_found_from_frame
from ort_strategy.torch_compat.names import Patch, around
from ort_strategy.torch_compat.private import exc


def missing_keys_guarded() -> Patch:
    """Dynamo takes a `KeyError` for certain, so it would miss a key that is added later, as to `os.environ`."""
    if "key_present" in inspect.signature(variables.ConstDictVariable.install_dict_contains_guard).parameters:
        return contextlib.nullcontext()  # From 2.16, it guards that itself.

    def look_up(original: Callable[..., Any], table: Any, tx: Any, key: Any) -> Any:
        if table.source and key not in table:
            if key.source is None and key.is_python_constant():
                table.install_dict_contains_guard(tx, [key])
            else:
                table.install_dict_keys_match_guard()
        return original(table, tx, key)

    return around(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", look_up)


@contextlib.contextmanager
def instance_dictionaries_guarded() -> Iterator[None]:
    """Dynamo has no guard on what `obj.__dict__` or `vars(obj)` lacks."""

    def guard(tx: Any, item: Any) -> None:
        if tx.f_globals.get("__name__", "").startswith("torch."):  # Its layers look there only for their tables.
            return
        is_outer = isinstance(item := item.realize(), variables.UserDefinedObjectVariable) and item.source
        if is_outer and type(getattr(item.value, "__dict__", None)) is dict:
            install_guard(AttrSource(item.source, "__dict__").make_guard(GuardBuilder.SEQUENCE_LENGTH))

    def load_attribute(original: Callable[..., None], tx: Any, attribute: Any) -> None:
        if getattr(attribute, "argval", attribute) == "__dict__":  # Some releases pass the instruction.
            guard(tx, tx.stack[-1])
        original(tx, attribute)

    def call(original: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if builtin.fn is vars and args:
            guard(tx, args[0])
        return original(builtin, tx, args, kwargs)

    with (
        around(InstructionTranslatorBase, "_load_attr", load_attribute),
        around(variables.BuiltinVariable, "call_function", call),
    ):
        yield


@contextlib.contextmanager
def missing_attributes_guarded() -> Iterator[None]:
    """Dynamo guards what `hasattr` finds, but not an `AttributeError` that the code catches."""

    def load_attribute(original: Callable[..., None], tx: Any, attribute: Any) -> None:
        owner = tx.stack[-1]
        try:
            original(tx, attribute)
        except exc.ObservedAttributeError:
            _guard_attribute(owner.source, getattr(attribute, "argval", attribute))
            raise

    def call(original: Callable[..., None], tx: Any, function: Any, args: Any, kwargs: Any) -> None:
        try:
            original(tx, function, args, kwargs)
        except exc.ObservedAttributeError:
            if function.is_python_constant() and function.as_python_constant() is getattr:
                _guard_attribute(args[0].source, args[1].as_python_constant())
            raise

    with (
        around(InstructionTranslatorBase, "_load_attr", load_attribute),
        around(InstructionTranslatorBase, "call_function", call),
    ):
        yield


def _guard_attribute(owner: Any, name: str) -> None:
    if not is_found_from_frame(owner):
        return
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:  # 2.12 and later.
        install_guard(owner.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    else:
        install_guard(AttrSource(owner, name).make_guard(GuardBuilder.HASATTR))


def missing_names_stay_in_python() -> Patch:
    """From 2.14, Dynamo raises the `NameError` itself, with no guard."""

    def load(original: Callable[..., Any], tx: Any, name: str) -> Any:
        if name not in tx.f_builtins:
            break_graph(f"The name {name} is not defined", NameError(name))
        return original(tx, name)

    return around(InstructionTranslatorBase, "load_builtin_from_argval", load)
