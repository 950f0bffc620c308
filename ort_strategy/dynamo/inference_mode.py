"""Runs a call under `no_grad` in place of inference mode, so that the two share a graph."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ort_strategy.torch_compat.private import (
    pytree,
)


def can_leave_inference_mode(target: object) -> bool:
    """Whether `target` is a module without tensors made in inference mode, which only that mode may update."""
    if not isinstance(target, nn.Module):
        return False
    for module in target.modules():
        for table in (vars(module), module._buffers, module._parameters):
            if any(isinstance(value, torch.Tensor) and torch.is_inference(value) for value in table.values()):
                return False
    return True


@contextlib.contextmanager
def as_no_grad(arguments: Any) -> Iterator[Any]:
    """Swap inference mode for `no_grad`, so that both use one graph. Gives the arguments to call with."""
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        yield _with_ordinary_tensors(arguments, {}, undo)


def _with_ordinary_tensors(value: Any, seen: dict[int, Any], undo: contextlib.ExitStack) -> Any:
    """`value`, with an ordinary tensor on the same memory for each inference tensor.

    A list or a dict stays itself, since the call may write to it, and holds those tensors until `undo` closes.
    """
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value
    if type(value) is torch.Tensor and value.is_inference() and value.layout is torch.strided:
        alias = value.new_empty(0).set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
        seen[id(value)] = value, alias
    elif type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = [_with_ordinary_tensors(part, seen, undo) for part in value]
        if any(map(operator.is_not, parts, value)):
            seen[id(value)] = value, tuple.__new__(type(value), parts)
    else:
        for kind, container in _storage_of(value):
            for key, part in _items(kind, container):
                if (stand_in := _with_ordinary_tensors(part, seen, undo)) is not part:
                    kind.__setitem__(container, key, stand_in)
                    undo.callback(_put_back, kind, container, part, stand_in)
    return seen[id(value)][1]


def _storage_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """Where a container keeps its parts, each with the built-in type that reaches them past a subclass's own rules."""
    yield from ((kind, value) for kind in (dict, list, deque) if issubclass(type(value), kind))
    is_container = isinstance(value, Mapping) or type(value) in pytree.SUPPORTED_NODES
    if hasattr(value, "__dict__") and (is_container or _is_record(value)):
        yield dict, vars(value)


def _is_record(value: Any, depth: int = 2) -> bool:
    """Whether it is a plain object, such as a batch, with tensors in it or in the objects near it."""
    if callable(value) or isinstance(value, torch.Tensor | ModuleType):
        return False
    leaves = pytree.tree_leaves(vars(value)) if hasattr(value, "__dict__") else ()
    return any(isinstance(leaf, torch.Tensor) or (depth > 0 and _is_record(leaf, depth - 1)) for leaf in leaves)


def _put_back(kind: Any, container: Any, original: Any, stand_in: Any) -> None:
    for key, part in _items(kind, container):
        if part is stand_in:
            kind.__setitem__(container, key, original)


def _items(kind: Any, container: Any) -> list[tuple[Any, Any]]:
    return list(dict.items(container) if kind is dict else enumerate(kind.__iter__(container)))
