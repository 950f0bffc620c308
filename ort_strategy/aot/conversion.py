"""Converts a traced FX graph to this package's IR, after which nothing depends on torch's tracing state."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Node, Origin, Size, TensorType, Value, map_arguments, values_in
from ort_strategy.ir.graph import leaves
from ort_strategy.ir.types import plain
from ort_strategy.runtime.sizes import readings, symbols_in
from ort_strategy.source_files import OUR_FOLDER, TORCH_FOLDER
from ort_strategy.torch_compat.operators import draws_random_numbers, may_raise, with_defaults
from ort_strategy.torch_compat.private import (
    OperatorBase,
    descriptors,
    disable_proxy_modes_tracing,
    statically_known_true,
    with_effects,
)
from ort_strategy.torch_compat.shapes import SYMBOLIC_NUMBERS, size_hint

aten = torch.ops.aten

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+)')


def convert(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: Iterable[Any],
    backward: set[fx.Node],
    symbols: Iterable[sympy.Symbol],
) -> Graph:
    """The part of `module` from `inputs` to `outputs`. Its other placeholders are effect tokens, which are dropped."""
    graph = Graph()
    converted: dict[fx.Node, Any] = dict.fromkeys(module.graph.find_nodes(op="placeholder"))
    for node in inputs:
        converted[node] = _describe(node.meta.get("val"))
        graph.inputs.append(converted[node])
    # An incoming gradient may have a size that only forward finds out.
    given = [converted[node] for node in inputs if not isinstance(node.meta.get("desc"), descriptors.TangentAOTInput)]
    known = {*symbols, *readings(given)}

    outputs = list(outputs)
    live = _ancestors(outputs)

    def argument(item: Any) -> Any:
        return (
            converted[item]
            if isinstance(item, fx.Node)
            else _describe(item)
            if isinstance(item, SYMBOLIC_NUMBERS)
            else item
        )

    def call(node: fx.Node, op: Any, args: Any, traced: Any, ordered: bool) -> Any:
        results = map_arguments(_describe, traced)
        outputs = tuple(leaves(results))
        binds = tuple(symbol for symbol in readings(outputs) if symbol not in known)
        known.update(binds)
        args, kwargs = with_defaults(op, *map_arguments(argument, (tuple(args), node.kwargs)))
        is_only_a_check = node not in live and node not in backward and may_raise(op)
        ordered = ordered or bool(binds) or draws_random_numbers(op, args) or is_only_a_check
        graph.nodes.append(Node(op, args, kwargs, outputs, origin_of(node, op, node in backward), ordered, binds))
        return results

    for node in module.graph.nodes:
        traced = node.meta.get("val")
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            is_tensor = isinstance(held, torch.Tensor)
            converted[node] = call(node, aten.lift_fresh_copy.default, [held], held, False) if is_tensor else held
        elif node.op != "call_function":
            continue
        elif node.target is operator.getitem:
            converted[node] = converted[node.args[0]][node.args[1]]
        elif node.target is with_effects:
            _token, op, *args = node.args
            results = call(node, op, args, traced[1:] if len(traced) > 2 else traced[-1], ordered=True)
            converted[node] = (None, *results) if len(traced) > 2 else (None, results)
        elif isinstance(traced, (*SYMBOLIC_NUMBERS, int, float)) and known.issuperset(symbols_in([_describe(traced)])):
            converted[node] = _describe(traced)
        elif isinstance(node.target, OperatorBase):
            converted[node] = call(node, node.target, node.args, traced, node.is_impure(impure_random=False))
        else:
            raise UnsupportedError(f"its graph calls {node.target}, which is not an operator")
    graph.outputs = [argument(item) for item in outputs]
    graph.prune()
    _check_symbols(graph, known)
    return graph


def result_order(function: Callable[[], torch.Tensor]) -> list[int]:
    """While tracing: the dimensions of what `function` would give, from outermost to innermost. It leaves no trace."""
    with disable_proxy_modes_tracing():
        traced = _type_of(function())
    return list(traced.order or range(len(traced.shape)))


def _ancestors(outputs: Iterable[Any]) -> set[fx.Node]:
    found, pending = set(), [item for item in outputs if isinstance(item, fx.Node)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _check_symbols(graph: Graph, known: set[sympy.Symbol]) -> None:
    used = [[node.args, node.kwargs, [value.type.shape for value in values_in(node.outputs)]] for node in graph.nodes]
    if unknown := set(symbols_in([used, graph.outputs])) - known:
        raise UnsupportedError(f"the sizes {sorted(map(str, unknown))} cannot be read off its inputs")


def _describe(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor):
        return Value(_type_of(traced))
    if isinstance(traced, SYMBOLIC_NUMBERS):
        expression = traced.node.expr
        return expression if expression.free_symbols else traced.node.pytype(expression)
    return traced if isinstance(traced, int | float) else None


def _size(size: Any) -> Size:
    if not isinstance(size, torch.SymInt):
        return size
    # Broadcasting and emptiness are decided at compile time, so such sizes are fixed, by a guard.
    return int(size) if size.node.hint in (0, 1) else plain(size.node.expr)


def _type_of(tensor: torch.Tensor) -> TensorType:
    shape = tuple(map(_size, tensor.shape))
    if tensor.layout != torch.strided:
        return TensorType(tensor.dtype, shape, tensor.device, strided=False)
    sizes, strides = [size_hint(size) for size in tensor.shape], [size_hint(stride) for stride in tensor.stride()]
    spread = [dim for dim, size in enumerate(sizes) if size != 1]
    inner_first = sorted(spread, key=lambda dim: (strides[dim], -dim))
    covered, packed = 1, True
    for dim in inner_first:
        packed &= strides[dim] == covered
        covered *= sizes[dim]
    order = None
    if packed and covered and inner_first[::-1] != spread:
        order = (*(dim for dim in range(len(sizes)) if dim not in spread), *reversed(inner_first))
    dense = packed and statically_known_true(tensor.storage_offset() == 0)
    return TensorType(tensor.dtype, shape, tensor.device, order, dense=dense)


def origin_of(node: fx.Node, op: Any, backward: bool) -> Origin:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return Origin(
        op=str(op),
        source=_users_line(node.meta.get("stack_trace") or ""),
        module=module_name(list(modules.values())[-1][0]) if modules else "",
        backward=backward,
        checkpointed=node.meta.get("recompute") in _RECOMPUTED and not _feeds_later_checkpoint(node),
    )


@functools.lru_cache(maxsize=1024)
def _users_line(stack_trace: str) -> str:
    frames = [frame for frame in _FRAME.finditer(stack_trace) if not frame["file"].startswith(OUR_FOLDER)]
    theirs = [frame for frame in frames if not frame["file"].startswith(TORCH_FOLDER)] or frames
    return f"{theirs[-1]['file']}:{theirs[-1]['line']}" if theirs else ""


def module_name(access_path: str) -> str:
    """`L['self']._modules['layers'][0].fc` as `layers.0.fc`."""
    parts = re.findall(r"\w+", access_path)[2:]
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod"))


def _feeds_later_checkpoint(node: fx.Node) -> bool:
    """What passes between two checkpointed regions is kept, as the input of the second."""
    users = [*node.users, *(user for item in node.users if item.target is operator.getitem for user in item.users)]
    region = node.meta.get("ac_graph_id", 0)
    return any(user.meta.get("ac_graph_id", region) > region for user in users)
