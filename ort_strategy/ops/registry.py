"""Tables of symbolics: which function lowers which operator."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import torch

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


class KeptInTorch(Exception):
    """Raised by a built-in symbolic when torch is the right place for the operator. It says why."""


def overloads_of(op: Any) -> list[Any]:
    """The overloads that `op` stands for, leaving out those that write into an `out=` argument."""
    if isinstance(op, torch.library.CustomOpDef):
        op = repr(op).removeprefix("<CustomOpDef(").removesuffix(")>")
    if isinstance(op, str):
        op = operator_named(op)
    if hasattr(op, "overloadpacket"):
        return [op]
    if not hasattr(op, "overloads"):
        raise TypeError(
            f"{op!r} is not an operator. Give one from torch.ops, or its name, such as 'aten::gelu'. "
            "For a plain function, use symbolic_override."
        )
    return [getattr(op, name) for name in op.overloads() if not name.endswith("out")]


def operator_named(name: str) -> Any:
    found: Any = torch.ops
    for part in name.replace("::", ".").split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise ValueError(f"torch has no operator named {name!r}. Names look like 'aten::gelu' or 'aten::add.Tensor'.")
    return found
