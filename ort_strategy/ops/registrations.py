"""The symbolics and gradients that the user has registered."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ort_strategy.closures import enclosed_by
from ort_strategy.errors import ORTWarning
from ort_strategy.ops.registry import F, Symbolic, built_in, operator_named, overloads_of

_symbolics: dict[Any, Symbolic] = {}
_gradients: dict[Any, Callable[..., Any]] = {}
_TABLES = {"symbolic": _symbolics, "gradient": _gradients}
_revision = 0


def revision() -> int:
    """Grows whenever a registration changes, so that graphs exported before it are exported again."""
    return _revision


def symbolic_for(op: Any) -> Symbolic | None:
    return _symbolics.get(op) or built_in.get(op)


def user_symbolics() -> dict[Any, Symbolic]:
    return dict(_symbolics)


def user_gradients() -> dict[Any, Callable[..., Any]]:
    return dict(_gradients)


def register_symbolic(op: Any) -> Callable[[F], F]:
    """Run `op` on ONNX Runtime as the decorated function describes, in place of any built-in symbolic.

    `op` is an ATen or `torch.library` operator, one overload of it, or its name, as in `"aten::erfinv"`.
    The function takes a builder and the operator's arguments, and returns the results:

        @register_symbolic(torch.ops.mylib.softsign)
        def softsign(g, x):
            return g.op("Softsign", x)
    """
    return _registration(_symbolics, op)


def unregister_symbolic(op: Any) -> None:
    """Undo `register_symbolic`. The built-in symbolic applies again, if there is one."""
    for overload in overloads_of(op):
        _set(_symbolics, overload, None)


def register_gradient(op: Any) -> Callable[[F], F]:
    """Differentiate `op` with the decorated function in exported graphs. Eager calls are not affected.

    The function is written in torch. It takes the gradient of the result (a tuple, if there are several) and
    the operator's arguments, and returns the gradients of the tensor arguments, in their order:

        @register_gradient(torch.ops.aten.round)
        def straight_through(grad, x):
            return grad
    """
    return _registration(_gradients, op)


def registrations() -> list[tuple[str, str, bytes]]:
    """The user's registrations as plain data, to travel in a pickle. Functions go by name, if they have one."""
    entries = []
    for kind, table in _TABLES.items():
        for overload, function in table.items():
            pickled = b""
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                pickled = pickle.dumps(function)
            entries.append((kind, str(overload), pickled))
    return entries


def restore(entries: Iterable[tuple[str, str, bytes]]) -> None:
    """Register what `registrations` gave in another process, wherever this one has nothing of its own."""
    for kind, name, pickled in entries:
        if name in map(str, _TABLES[kind]):
            continue
        try:
            function = pickle.loads(pickled)  # First, since importing its module may define the operator.
            _set(_TABLES[kind], operator_named(name), function)
        except (AttributeError, EOFError, ImportError, ValueError):
            warnings.warn(
                f"The {kind} registered for {name} did not reach this process. Define it, and its operator, at the "
                "top level of a module.",
                ORTWarning,
                stacklevel=2,
            )


def _registration(table: dict[Any, Callable[..., Any]], op: Any) -> Callable[[F], F]:
    overloads = overloads_of(op)

    def decorate(function: F) -> F:
        for overload in overloads:
            _set(table, overload, function)
        return function

    return decorate


def _set(table: dict[Any, Callable[..., Any]], overload: Any, function: Callable[..., Any] | None) -> None:
    global _revision
    if _is_same_function(table.get(overload), function):
        return
    _revision += 1
    if function is None:
        del table[overload]
    else:
        table[overload] = function


def _is_same_function(old: Any, new: Any) -> bool:
    """A `def` that runs again, as in a `setup` hook, makes a new object but changes nothing."""
    if old is new or not (hasattr(old, "__code__") and hasattr(new, "__code__")):
        return old is new

    def parts(function: Any) -> list[Any]:
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        return [function.__code__, getattr(function, "__self__", None), *defaults, *enclosed_by(function).values()]

    return list(map(id, parts(old))) == list(map(id, parts(new)))
