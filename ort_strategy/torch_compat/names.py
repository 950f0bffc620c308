"""Looking up names that not every release has."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

Patch = contextlib.AbstractContextManager[Any]


def first_of(owner: object, *names: str, default: Any = None) -> Any:
    """The first of these attributes that `owner` has."""
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), default)


def optional(make_patch: Callable[[], Patch]) -> Callable[[], Patch]:
    """A release of torch that lacks a name which `make_patch` imports or replaces goes without that patch."""

    @functools.wraps(make_patch)
    @contextlib.contextmanager
    def if_possible() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(AttributeError, ImportError):
                stack.enter_context(make_patch())
            yield

    return if_possible


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Replace a function or a method with `wrapper`, which takes the original and then its arguments."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
