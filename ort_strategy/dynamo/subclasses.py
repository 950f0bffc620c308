"""Tensor subclasses that hand metadata on to their results, with a `__torch_function__` that Dynamo cannot trace.

The graph is captured for plain tensors, and the subclass meets it as one operator. That is right only if the subclass
changes no number, and labels a graph's result as it would one operator's. The first call tries both in torch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn

from ort_strategy.diagnostics.profiling import not_sampled
from ort_strategy.torch_compat.autograd import nodes_from
from ort_strategy.torch_compat.private import DisableTorchFunctionSubclass, pytree

Function = Callable[..., Any]


def is_subclass(x: object) -> bool:
    """Of the kind that lives in Python alone. One that also has `__torch_dispatch__` holds its data in its own way."""
    if not isinstance(x, Tensor) or type(x) is Tensor or isinstance(x, nn.Parameter):
        return False
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


class SubclassGraph:
    """A graph that takes tensors of such a subclass. `refuse` is told why it runs in torch, if it must."""

    def __init__(self, graph: fx.Graph, compiled: Function, in_torch: Function, refuse: Callable[[str], None]) -> None:
        self._compiled, self._in_torch, self._refuse = compiled, in_torch, refuse
        self._origins = _origins(graph)
        self._run: Function = self._first_call

    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    def _first_call(self, *arguments: Any) -> Any:
        positions = [index for index, x in enumerate(arguments) if is_subclass(x)]
        with not_sampled():
            expected, plain = (_trial(self._in_torch, arguments, keeps_class) for keeps_class in (True, False))
            sources = [
                [position for position in origins if position in positions] if is_subclass(x) else []
                for x, origins in zip(expected, self._origins, strict=True)
            ]
            actual = _labelled(plain, sources, {i: _copy(arguments[i], keeps_class=True) for i in positions})
            if not all(map(_is_same, actual, expected)):
                name = type(arguments[positions[0]]).__name__
                return self._in_torch_from_now(f"{name} does more than hand its metadata on", arguments)

        def run(*arguments: Any) -> Any:
            given = list(arguments)
            for position in positions:
                given[position] = _plain(given[position])
            return _labelled(self._compiled(*given), sources, arguments)

        self._run = run
        return run(*arguments)

    def _in_torch_from_now(self, reason: str, arguments: Sequence[Any]) -> Any:
        self._refuse(f"{reason}. Pass plain tensors, as with x.as_subclass(torch.Tensor)")
        self._run = self._in_torch
        return self._run(*arguments)


def _origins(graph: fx.Graph) -> list[list[int]]:
    """The positions of the inputs that each result comes from, leftmost operands first. A size hands nothing on."""
    origins = {node: [position] for position, node in enumerate(graph.find_nodes(op="placeholder"))}
    for node in graph.nodes:
        if node not in origins:
            has_tensors = any(isinstance(x, Tensor) for x in pytree.tree_leaves(node.meta.get("example_value")))
            operands = node.all_input_nodes if has_tensors else []
            origins[node] = list(dict.fromkeys(position for x in operands for position in origins[x]))
    return [origins.get(result, []) for result in graph.output_node().args[0]]  # type: ignore[union-attr]


def _labelled(results: Sequence[Any], sources: Sequence[Sequence[int]], arguments: Any) -> tuple[Any, ...]:
    def label(result: Tensor, *operands: Tensor) -> Tensor:
        def graph(*_: Tensor) -> Tensor:
            return result

        return type(operands[0]).__torch_function__(graph, tuple(dict.fromkeys(map(type, operands))), operands, {})

    pairs = zip(results, sources, strict=True)
    return tuple(label(x, *(arguments[i] for i in positions)) if positions else x for x, positions in pairs)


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
        and _has_same_history(actual, expected)
        and all(map(_is_equal, leaves, expected_leaves))
    )


def _is_equal(a: Any, b: Any) -> bool:
    return a is b or (a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else numpy.array_equal(a, b))


def _has_same_history(plain: Tensor, labelled: Tensor) -> bool:
    """A custom gradient shows here, as does a factor that is 1 for now.

    Each result of a subclass is a view, and autograd hides an operator that changes a view inside `CopySlices`.
    """
    ours, theirs = _operators(plain), _operators(labelled)
    return ours.total() == theirs.total() and all(name.endswith("CopySlices") for name in theirs - ours)


def _operators(x: Tensor) -> Counter[str]:
    """Less the changes of class, and the views that autograd makes anew after a change in place."""
    return Counter(
        node.name() for node in nodes_from([x.grad_fn]) if not node.name().startswith(("Alias", "AsStrided"))
    )
