"""Finds the rows of products that cannot reach a result, such as those of padding, so that forward can skip them.

Need flows back from the results. Attention needs only the keys that its mask shows, a loss only the rows that have a
label, and a selection only its position. A skipped row holds finite numbers that mean nothing. Backward multiplies them
by its gradient there, which is exactly zero. So need narrows only through operators that keep numbers finite.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from ort_strategy.ir import Graph, Node, Value, same_shape, values_in
from ort_strategy.ops.cross_entropy import CROSS_ENTROPY
from ort_strategy.ops.fused_attention import ATTENTION
from ort_strategy.passes.padding import masks
from ort_strategy.passes.padding.positions import EVERYWHERE, NOWHERE, Positions, carried, restricted, union

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.addmm.default}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach", "clone", "_to_copy"}
_FINITE = {"add", "sub", "rsub", "mul", "neg", "where", "expand", "tanh", "sigmoid", "erf", "gelu", "silu", "relu"}
_LEAST_EPSILON = 1e-20  # The slope of a root there still fits float32.
_ALONG_ONE_DIMENSION = {"slice": 1, "split": 2, "split_with_sizes": 2, "cat": 1}
"""With the position of that dimension among the arguments."""

Needs = Iterator[tuple[Value, Positions]]


def needed_rows(graph: Graph, results: int) -> dict[Node, Positions]:
    """For the products that are not needed whole. The outputs from `results` on are only saved for backward."""
    analysis = _Analysis(graph, graph.outputs[:results])
    products = (node for node in graph.nodes if node.op in _PRODUCTS)
    rows = {x: carried(analysis.need[x.output], x.output.type.shape, x.output.type.shape[:1], {0: 0}) for x in products}
    return {node: positions for node, positions in rows.items() if positions not in (NOWHERE, EVERYWHERE)}


class _Analysis:
    def __init__(self, graph: Graph, results: list[Value]) -> None:
        self.need: defaultdict[Value, Positions] = defaultdict(tuple, dict.fromkeys(values_in(results), EVERYWHERE))
        # A mask must be ready before the products, and not change what is drawn or checked when.
        waiting = (node.outputs for node in graph.nodes if node.op in _PRODUCTS or node.ordered)
        self._late = graph.downstream(values_in(list(waiting)))
        self._trainable = graph.downstream(x for x in values_in(graph.inputs) if x.type.dtype.is_floating_point)
        for node in reversed(graph.nodes):
            needs = defaultdict(list)
            for value, positions in () if node.ordered else self._needs_of(node):
                needs[value].append(positions)
            for value in node.inputs:
                # An operand that is also passed in a place which no rule covers is needed whole.
                is_covered = len(needs[value]) >= node.inputs.count(value)
                self.need[value] = union(self.need[value], *needs[value]) if is_covered else EVERYWHERE

    def _needs_of(self, node: Node) -> Needs:
        """An operand that it does not name is needed whole."""
        if not (node.args and node.inputs and (results := values_in(node.outputs))):
            return
        name, x, rank = _name(node), node.args[0], len(results[0].type.shape)
        if name in _RESHAPES and node.op is not aten.view.dtype:
            yield x, self.need[node.output]
        elif name in ("t", "transpose", "permute"):
            yield self._along(node, x, dict(enumerate(_permutation(node))))
        elif name in _ALONG_ONE_DIMENSION:
            dim = node.args[_ALONG_ONE_DIMENSION[name]] % rank
            kept = [
                d
                for d in range(rank)
                if d != dim or (name == "slice" and same_shape(x.type.shape, results[0].type.shape))
            ]
            yield from (self._along(node, part, _same(kept)) for part in node.inputs if len(part.type.shape) == rank)
        elif name in ("select", "unbind"):
            yield self._selected(node, x, node.args[1] % (rank + 1))
        elif node.op is aten.index.Tensor:
            yield from self._indexed(*node.args)
        elif _keeps_finite(node):
            yield from self._pointwise(node)
        elif node.op in (aten.mean.dim, aten.sum.dim_IntList) and node.args[1] and x.type.shape:
            reduced = {dim % len(x.type.shape) for dim in node.args[1]}
            kept = [dim for dim in range(len(x.type.shape)) if dim not in reduced]
            yield self._along(node, x, _same(kept) if node.args[2] else dict(enumerate(kept)))
        elif name == "native_layer_norm" and _is_positive(node.args[4]):
            yield self._along(node, x, _same(range(rank - len(node.args[1]))))
        elif node.op in _PRODUCTS:
            yield self._along(node, node.args[-2], {0: 0})
        elif node.op is ATTENTION:
            yield from self._attention(node, *node.args[:4])
        elif node.op is CROSS_ENTROPY or name == "projected_cross_entropy":
            labels = node.args[1 if node.op is CROSS_ENTROPY else 3]
            if labels not in self._late:
                yield (
                    x,
                    restricted(EVERYWHERE, x.type.shape, [0], masks.other_than, labels, node.kwargs["ignore_index"]),
                )

    def _along(self, node: Node, operand: Value, dims: Mapping[int, int]) -> tuple[Value, Positions]:
        """`dims` pairs dimensions of the results with those of the operand."""
        parts = (carried(self.need[y], y.type.shape, operand.type.shape, dims) for y in values_in(node.outputs))
        return operand, union(*parts)

    def _pointwise(self, node: Node) -> Needs:
        shape = node.output.type.shape
        for x in node.inputs:
            lacking = len(shape) - len(x.type.shape)
            _, positions = self._along(node, x, {dim + lacking: dim for dim in range(len(x.type.shape))})
            if _name(node) == "mul" and len(node.inputs) == 2 and same_shape(x.type.shape, shape):
                factor = _before_broadcast(node.inputs[node.inputs[0] is x])
                if factor not in self._late and factor not in self._trainable:
                    sizes = enumerate(factor.type.shape, len(shape) - len(factor.type.shape))
                    dims = [dim for dim, size in sizes if size != 1]
                    positions = restricted(positions, shape, dims, masks.other_than, factor, 0)
            yield x, positions

    def _selected(self, node: Node, x: Value, dim: int) -> tuple[Value, Positions]:
        shape = x.type.shape
        _, positions = self._along(node, x, dict(enumerate(each for each in range(len(shape)) if each != dim)))
        if _name(node) == "select" and isinstance(node.args[2], int):
            positions = restricted(positions, shape, [dim], masks.one_position, shape[dim], node.args[2])
        return x, positions

    def _indexed(self, x: Value, indices: list[Value | None]) -> Needs:
        """One position of each sequence, such as its last token."""
        shape = x.type.shape
        usable = [index for index in indices if index and index.type.dtype == torch.int64 and index not in self._late]
        if len(usable) == len(indices) == 2 and all(same_shape(index.type.shape, shape[:1]) for index in usable):
            yield x, restricted(EVERYWHERE, shape, [0, 1], masks.indexed, *shape[:2], *usable)

    def _attention(self, node: Node, query: Value, key: Value, value: Value, mask: Value | None) -> Needs:
        yield self._along(node, query, {0: 0, 1: 2})
        # Beside `is_causal`, the largest number in a row of the mask may be for a key that is hidden.
        if mask is None or mask in self._late or (node.kwargs["causal"] and mask.type.dtype != torch.bool):
            return
        batch, _, _, keys = (1,) * (4 - len(mask.type.shape)) + mask.type.shape
        dims = [dim for dim, size in ((0, batch), (2, keys)) if size != 1]
        yield from ((x, restricted(EVERYWHERE, x.type.shape, dims, masks.visible_keys, mask)) for x in (key, value))


def _name(node: Node | None) -> str:
    is_ours = node is not None and getattr(node.op, "namespace", None) in ("aten", "ort_strategy")
    return node.op.overloadpacket.__name__ if node and is_ours else ""


def _same(dims: Iterable[int]) -> dict[int, int]:
    return {dim: dim for dim in dims}


def _permutation(node: Node) -> list[int]:
    rank = len(node.output.type.shape)
    if _name(node) == "permute":
        return [dim % rank for dim in node.args[1]]
    first, second = (dim % max(rank, 1) for dim in node.args[1:] or (0, -1))
    return [{first: second, second: first}.get(dim, dim) for dim in range(rank)]


def _before_broadcast(x: Value) -> Value:
    """It is zero wherever this is."""
    return _before_broadcast(x.node.args[0]) if x.node and _name(x.node) in ("expand", "_to_copy") else x


def _keeps_finite(node: Node) -> bool:
    """Whether it is pointwise, and has a finite value and slope whatever the operands that can be skipped."""
    # The slope of a root at epsilon overflows float16.
    has_range = all(x.type.dtype != torch.float16 for x in node.inputs)
    match _name(node):
        case "div":
            return _is_positive(node.args[1]) and (has_range or not isinstance(node.args[1], Value))
        case "sqrt" | "rsqrt":
            return _is_positive(node.args[0]) and has_range
        case "pow":
            return node.op is aten.pow.Tensor_Scalar and node.args[1] in (2, 3)
    return _name(node) in _FINITE


def _is_positive(x: object) -> bool:
    """Such as the mean square of a row, plus epsilon."""
    if not isinstance(x, Value):
        return isinstance(x, int | float) and x >= _LEAST_EPSILON
    if x.node and _name(x.node) == "add" and x.node.kwargs.get("alpha", 1) == 1:
        return _is_square(x.node.args[0]) and _is_positive(x.node.args[1])
    return x.node is not None and _name(x.node) == "sqrt" and _is_positive(x.node.args[0])


def _is_square(x: object) -> bool:
    """Or a sum or mean of squares."""
    node = x.node if isinstance(x, Value) else None
    if node and _name(node) in ("mean", "sum"):
        return _is_square(node.args[0])
    return node is not None and node.op is aten.pow.Tensor_Scalar and node.args[1] == 2
