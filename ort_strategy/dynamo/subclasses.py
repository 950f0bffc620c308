"""Tensor subclasses that hand metadata on to their results, with a `__torch_function__` that Dynamo cannot trace.

The graph is captured for plain tensors, and the subclass meets it as one operator. That is right only if the subclass
changes no number, and labels a graph's result as it would one operator's. The first call tries both in torch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ort_strategy.diagnostics.arithmetic import not_sampled
from ort_strategy.diagnostics.history import nodes_under
from ort_strategy.torch_compat.private import DisableTorchFunctionSubclass, pytree

Function = Callable[..., Any]


def is_subclass(x: object) -> bool:
    """Of the kind that lives in Python alone. One that also has `__torch_dispatch__` holds its data in its own way."""
    if not isinstance(x, Tensor) or type(x) is Tensor or isinstance(x, nn.Parameter):
        return False
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


class SubclassGraph:
    """A graph that takes tensors of such a subclass. `refuse` is told why it runs in torch, if it must."""

    def __init__(self, compiled: Function, in_torch: Function, refuse: Callable[[str], None]) -> None:
        self._compiled, self._in_torch, self._refuse = compiled, in_torch, refuse
        self._run: Function = self._first_call

    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    def _first_call(self, *arguments: Any) -> Any:
        position, *others = [index for index, x in enumerate(arguments) if is_subclass(x)]
        name = type(arguments[position]).__name__
        if others:
            return self._in_torch_from_now(f"it takes more than one {name}", arguments)
        with not_sampled():
            expected, plain = (_trial(self._in_torch, arguments, keeps_class) for keeps_class in (True, False))
            is_labelled = [is_subclass(x) for x in expected]
            actual = _labelled(plain, is_labelled, _copy(arguments[position], keeps_class=True))
            if not all(map(_is_same, actual, expected)):
                return self._in_torch_from_now(f"{name} does more than hand its metadata on", arguments)

        def run(*arguments: Any) -> Any:
            x = arguments[position]
            return _labelled(
                self._compiled(*arguments[:position], _plain(x), *arguments[position + 1 :]), is_labelled, x
            )

        self._run = run
        return run(*arguments)

    def _in_torch_from_now(self, reason: str, arguments: Sequence[Any]) -> Any:
        self._refuse(f"{reason}. Pass plain tensors, as with x.as_subclass(torch.Tensor)")
        self._run = self._in_torch
        return self._run(*arguments)


def _labelled(results: Sequence[Any], is_labelled: Sequence[bool], source: Tensor) -> tuple[Any, ...]:
    def label(result: Tensor) -> Tensor:
        def graph(_: Tensor) -> Tensor:
            return result

        return type(source).__torch_function__(graph, (type(source),), (source,), {})

    return tuple(label(x) if wanted else x for x, wanted in zip(results, is_labelled, strict=True))


def _plain(x: Tensor) -> Tensor:
    with DisableTorchFunctionSubclass():
        return x.as_subclass(Tensor)


def _trial(function: Function, arguments: Sequence[Any], keeps_class: bool) -> Any:
    """A run that leaves no trace on the arguments or the random generators."""
    with torch.random.fork_rng({x.device for x in arguments if isinstance(x, Tensor) and x.is_cuda}):
        return function(*(_copy(x, keeps_class) if isinstance(x, Tensor) else x for x in arguments))


def _copy(x: Tensor, keeps_class: bool) -> Tensor:
    """It needs a gradient if it can, so that each operator on it shows in the results' history."""
    copy = _plain(x).detach().requires_grad_(x.is_floating_point() and (x.requires_grad or is_subclass(x))).clone()
    if keeps_class and is_subclass(x):
        copy = copy.as_subclass(type(x))
        vars(copy).update(vars(x))
    return copy


def _is_same(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected) or not isinstance(actual, Tensor):
        return type(actual) is type(expected) and actual == expected
    (leaves, structure), (expected_leaves, expected_structure) = (
        pytree.tree_flatten(vars(x)) for x in (actual, expected)
    )
    actual, expected = _plain(actual), _plain(expected)
    return (
        (actual.shape, actual.dtype, structure) == (expected.shape, expected.dtype, expected_structure)
        and torch.allclose(actual, expected, equal_nan=True)
        and _history(actual) == _history(expected)
        and all(map(_is_equal, leaves, expected_leaves))
    )


def _is_equal(a: Any, b: Any) -> bool:
    return a is b or (a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else numpy.array_equal(a, b))


def _history(x: Tensor) -> Counter[str]:
    """Its operators, less the changes of class. A custom gradient shows here, as does a factor that is 1 for now."""
    return Counter(node.name() for node in nodes_under(x) if not node.name().startswith("Alias"))
