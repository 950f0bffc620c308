"""Standing in for a method of one object, in a way that can be undone."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

from ort_strategy.torch_compat.dynamo import untraced


class StandIn:
    """Until `remove()`, or the end of a `with` block, `wrapper` is called with the method and then its arguments."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._attributes, self._name, self._wrapper = vars(owner), name, wrapper
        self._displaced = {name: self._attributes[name]} if name in self._attributes else {}
        self._method = getattr(owner, name)
        functools.update_wrapper(self, self._method, updated=())
        self._attributes[name] = self

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def remove(self) -> None:
        if self._attributes.get(self._name) is self:
            del self._attributes[self._name]
            self._attributes.update(self._displaced)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> Any:
        """A copy of the owner gets the plain method, bound to the copy."""
        return operator.getitem, ((self._method,), 0)
