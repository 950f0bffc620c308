"""Capturing a method of one module, in a way that can be undone."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ort_strategy.dynamo.call_hooks import active_tracer, untraced
from ort_strategy.dynamo.tree import CapturedTree


@contextmanager
def captured_method(tree: CapturedTree, name: str) -> Iterator[None]:
    """Within this block, the method `name` of the tree's root is captured as a whole, unless its caller is."""
    attributes = vars(tree.root)
    displaced = {name: attributes[name]} if name in attributes else {}
    attributes[name] = stand_in = _CapturedMethod(tree, name)
    try:
        yield
    finally:
        if attributes.get(name) is stand_in:
            del attributes[name]
            attributes.update(displaced)


class _CapturedMethod:
    def __init__(self, tree: CapturedTree, name: str) -> None:
        self.tree = tree
        self.method = getattr(tree.root, name)
        functools.update_wrapper(self, self.method, updated=())

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or active_tracer.get() is not None:
            return self.method(*args, **kwargs)
        return self.tree.call(self.method, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module gets the plain method, bound to the copy."""
        return operator.getitem, ((self.method,), 0)
