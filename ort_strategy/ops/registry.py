"""Which function lowers which operator."""

import contextlib
import functools
import inspect
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import torch

from ort_strategy.errors import ORTWarning

Symbolic: TypeAlias = Callable[..., Any]
"""Takes a `Builder` and the operator's arguments, defaults filled in, and returns its results."""

F = TypeVar("F", bound=Callable[..., Any])


class Symbolics(dict[Any, Symbolic]):
    """A table of symbolics. Called with overloads, packets or specialisable functions, it decorates theirs.

    A back end's table is asked before the built-in one. Its symbolics may pass by returning `NotImplemented`.
    """

    def __call__(self, *ops: Any) -> Callable[[F], F]:
        def decorate(symbolic: F) -> F:
            for key in (key for op in ops for key in ([op] if inspect.isfunction(op) else overloads_of(op))):
                if self.setdefault(key, symbolic) is not symbolic:
                    raise ValueError(f"{key} has two symbolics in one table")
            return symbolic

        return decorate

    def when_defined(self, name: str) -> Callable[[F], F]:
        """For an operator of a library that may not have been imported. It is filed under its name."""

        def decorate(symbolic: F) -> F:
            self[name] = symbolic
            return symbolic

        return decorate

    def keep_in_torch(self, reasons: Mapping[str, Iterable[Any]]) -> None:
        """Say, under each reason, which operators torch is the right place for."""
        for reason, ops in reasons.items():
            self(*ops)(Refusal(reason))


@dataclass(frozen=True)
class Refusal:
    """The symbolic of an operator that is torch's whatever its arguments."""

    reason: str

    def __call__(self, /, *_: Any, **__: Any) -> NoReturn:
        raise KeptInTorch(self.reason)


def specialisable(function: F) -> F:
    """Lets a back end's table stand in for a step of a symbolic. `function` takes the builder first."""

    @functools.wraps(function)
    def dispatch(g: Any, /, *args: Any, **kwargs: Any) -> Any:
        return g.apply(dispatch, function, *args, **kwargs)

    return cast(F, dispatch)


built_in = Symbolics()
_symbolics: dict[Any, Symbolic] = {}
_gradients: dict[Any, Callable[..., Any]] = {}
_TABLES = {"symbolic": _symbolics, "gradient": _gradients}
_revision = 0


class KeptInTorch(Exception):
    """Raised by a built-in symbolic when torch is the right place for the operator. It says why."""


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
            _set(_TABLES[kind], _named(name), function)
        except (AttributeError, EOFError, ImportError, ValueError):
            warnings.warn(
                f"The {kind} registered for {name} did not reach this process. Define it, and its operator, at the "
                "top level of a module.",
                ORTWarning,
                stacklevel=2,
            )


def overloads_of(op: Any) -> list[Any]:
    """The overloads that `op` stands for, leaving out those that write into an `out=` argument."""
    if isinstance(op, torch.library.CustomOpDef):
        op = repr(op).removeprefix("<CustomOpDef(").removesuffix(")>")
    if isinstance(op, str):
        op = _named(op)
    if hasattr(op, "overloadpacket"):
        return [op]
    if not hasattr(op, "overloads"):
        raise TypeError(
            f"{op!r} is not an operator. Give one from torch.ops, or its name, such as 'aten::gelu'. "
            "For a plain function, use symbolic_override."
        )
    return [getattr(op, name) for name in op.overloads() if not name.endswith("out")]


def _named(name: str) -> Any:
    found: Any = torch.ops
    for part in name.replace("::", ".").split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise ValueError(f"torch has no operator named {name!r}. Names look like 'aten::gelu' or 'aten::add.Tensor'.")
    return found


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
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        return [function.__code__, getattr(function, "__self__", None), *(function.__defaults__ or ()), *captured]

    return list(map(id, parts(old))) == list(map(id, parts(new)))
