"""Looking up names that not every release has."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch


def first_of(owner: object, *names: str, default: Any = None) -> Any:
    """The first of these attributes that `owner` has."""
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), default)


def patch_if_present(owner: object, name: str, wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Within this block, an attribute is `wrap` of what it was. A release without it goes without the patch."""
    if not hasattr(owner, name):
        return contextlib.nullcontext()
    return patch.object(owner, name, wrap(getattr(owner, name)))
