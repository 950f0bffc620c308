"""`symbolic_override`: a function's forward as an ONNX subgraph that the user writes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ort_strategy.aot.tracing import is_tracing
from ort_strategy.ir.graph import leaves, map_arguments
from ort_strategy.ops import Builder
from ort_strategy.ops.registry import Symbolic, built_in

F = TypeVar("F", bound=Callable[..., Any])

# The function is traced as usual, which gives its gradient and the types of its results. Those results then pass
# through this operator, whose symbolic ignores them. In torch it copies them.
_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define("subgraph(int call, Tensor[] inputs, Tensor[] results) -> Tensor[]")
_library.impl("subgraph", lambda call, inputs, results: [x.clone() for x in results], "CompositeExplicitAutograd")
SUBGRAPH = torch.ops.ort_strategy.subgraph.default

_calls: list[Symbolic] = []
"""For each traced call, its symbolic as a function of the builder and the flattened tensors."""

_PACKED = "packed sequence"


def symbolic_override(symbolic: Symbolic) -> Callable[[F], F]:
    """Give the decorated function, or `torch.autograd.Function`, an ONNX subgraph for its forward.

    `symbolic` takes a builder and the function's arguments: tensors, nested lists of them or a `PackedSequence`,
    and other values by keyword. The gradient stays the function's own. Outside an export the function is just called.

        @symbolic_override(lambda g, x, alpha: g.op("Celu", x, alpha=alpha))
        def celu(x, *, alpha):
            return x.clamp(min=0) + (alpha * (x / alpha).expm1()).clamp(max=0)
    """
    if not callable(symbolic):
        raise TypeError(f"symbolic_override takes the function that builds the subgraph, not {symbolic!r}.")

    def decorate(function: Any) -> Any:
        if isinstance(function, type) and issubclass(function, torch.autograd.Function):
            function.apply = staticmethod(functools.partial(with_subgraph, symbolic, function.apply))  # type: ignore[method-assign]
            return torch.compiler.allow_in_graph(function)

        @torch.compiler.allow_in_graph
        def whole(args: Any, kwargs: Any) -> Any:
            return _unpacked(with_subgraph(symbolic, function, *_packed(args), **_packed(kwargs)))

        @functools.wraps(function)
        def overridden(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                return function(*args, **kwargs)
            return _packed(whole(_unpacked(args), _unpacked(kwargs)))

        return overridden

    return decorate


def with_subgraph(symbolic: Symbolic, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. In an export, `symbolic` computes its results."""
    returned = function(*args, **kwargs)
    if not is_tracing():
        return returned
    arguments, results = _unpacked((args, kwargs)), _unpacked(returned)
    outline = _filled(arguments, [_Hole] * len(_tensors(arguments)))

    def flat_symbolic(g: Builder, inputs: Sequence[Any]) -> Any:
        args, kwargs = _packed(_filled(outline, inputs))
        return [leaf for leaf in leaves([symbolic(g, *args, **kwargs)]) if leaf is not None]

    _calls.append(flat_symbolic)
    outputs = _Subgraph.apply(len(_calls) - 1, [x.detach() for x in _tensors(arguments)], *_tensors(results))
    return _packed(_filled(results, outputs))


class _Subgraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: int, inputs: list[Tensor], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        outputs = SUBGRAPH(call, inputs, results)
        ctx.mark_non_differentiable(*(new for new, old in zip(outputs, results, strict=True) if not old.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients


@built_in(SUBGRAPH)
def subgraph(g: Builder, call: int, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
    return _calls[call](g, inputs)


class _Hole:
    """Where a tensor goes."""


def _tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in leaves([structure]) if isinstance(leaf, Tensor)]


def _filled(structure: Any, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return map_arguments(lambda leaf: next(remaining) if leaf is _Hole or isinstance(leaf, Tensor) else leaf, structure)


def _unpacked(structure: Any) -> Any:
    """Dynamo cannot pass a `PackedSequence` to a function that it keeps whole, so it travels as a dict."""
    if isinstance(structure, PackedSequence):
        return {_PACKED: tuple(structure)}
    return _each(_unpacked, structure)


def _packed(structure: Any) -> Any:
    if isinstance(structure, dict) and _PACKED in structure:
        fields = structure[_PACKED]
        # A symbolic's tensors would not pass the constructor's checks.
        return PackedSequence(*fields) if isinstance(fields[0], Tensor) else PackedSequence._make(fields)
    return _each(_packed, structure)


def _each(function: Callable[[Any], Any], structure: Any) -> Any:
    if isinstance(structure, dict):
        return {key: function(item) for key, item in structure.items()}
    if isinstance(structure, list):
        return [function(item) for item in structure]
    return tuple([function(item) for item in structure]) if isinstance(structure, tuple) else structure
