"""Finds the rows of products that cannot reach a result, such as those of padding, so that forward can skip them.

Need flows back from the results. Attention needs only the keys that its mask shows, a loss only the rows that have a
label, and a selection only its position. A skipped row holds finite numbers that mean nothing. Backward multiplies them
by its gradient there, which is exactly zero. So need narrows only through operators that keep numbers finite.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from ort_strategy.ir import Graph, Node, Value, same_shape, values_in
from ort_strategy.ops.cross_entropy import CROSS_ENTROPY, PROJECTED_CROSS_ENTROPY
from ort_strategy.ops.families import MATRIX_PRODUCTS
from ort_strategy.ops.fused_attention import ATTENTION
from ort_strategy.passes.padding import masks
from ort_strategy.passes.padding.operators import RESHAPES, before_broadcast, is_positive, keeps_finite, name_of
from ort_strategy.passes.padding.positions import EVERYWHERE, NOWHERE, Positions, carried, restricted, union
from ort_strategy.passes.padding.softmax import SOFTMAXES, HiddenKeys, hidden_keys, softmax_behind

aten = torch.ops.aten

_ALONG_ONE_DIMENSION = {"slice": 1, "split": 2, "split_with_sizes": 2, "cat": 1}
"""With the position of that dimension among the arguments."""

Needs = Iterator[tuple[Value, Positions]]


def needed_rows(graph: Graph, results: int) -> dict[Node, Positions]:
    """For the products that are not needed whole. The outputs from `results` on are only saved for backward."""
    analysis = _Analysis(graph, graph.outputs[:results])
    products = (node for node in graph.nodes if node.op in MATRIX_PRODUCTS)
    rows = {x: carried(analysis.need[x.output], x.output.type.shape, x.output.type.shape[:1], {0: 0}) for x in products}
    return {node: positions for node, positions in rows.items() if positions not in (NOWHERE, EVERYWHERE)}


class _Analysis:
    def __init__(self, graph: Graph, results: list[Value]) -> None:
        self.need: defaultdict[Value, Positions] = defaultdict(tuple, dict.fromkeys(values_in(results), EVERYWHERE))
        # A mask must be ready before the products, and not change what is drawn or checked when.
        waiting = (node.outputs for node in graph.nodes if node.op in MATRIX_PRODUCTS or node.ordered)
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
        name, x, rank = name_of(node), node.args[0], len(results[0].type.shape)
        if name in RESHAPES and node.op is not aten.view.dtype:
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
        elif keeps_finite(node):
            yield from self._pointwise(node)
        elif node.op in (aten.mean.dim, aten.sum.dim_IntList) and node.args[1] and x.type.shape:
            reduced = {dim % len(x.type.shape) for dim in node.args[1]}
            kept = [dim for dim in range(len(x.type.shape)) if dim not in reduced]
            yield self._along(node, x, _same(kept) if node.args[2] else dict(enumerate(kept)))
        elif name == "native_layer_norm" and is_positive(node.args[4]):
            yield self._along(node, x, _same(range(rank - len(node.args[1]))))
        elif node.op in MATRIX_PRODUCTS:
            yield self._along(node, node.args[-2], {0: 0})
        elif node.op is aten.bmm.default:
            yield from self._batched_product(node, *node.args)
        elif name in SOFTMAXES or name == "_log_softmax":
            _, rows = self._along(node, x, _same(dim for dim in range(rank) if dim != node.args[1] % rank))
            hiding = hidden_keys(node, self._late)
            yield x, hiding.only_visible(rows, x.type.shape, rank - 1) if hiding else rows
        elif name == "gather":
            yield self._gathered(node, x, node.args[1] % max(rank, 1), node.args[2])
        elif node.op is ATTENTION:
            yield from self._attention(node, *node.args[:4])
        elif node.op in (CROSS_ENTROPY, PROJECTED_CROSS_ENTROPY):
            yield self._labelled(x, node.args[1 if node.op is CROSS_ENTROPY else 3], node.kwargs["ignore_index"])
        elif name == "nll_loss_forward" and len(x.type.shape) == 2:
            yield self._labelled(x, node.args[1], node.args[4])

    def _along(self, node: Node, operand: Value, dims: Mapping[int, int]) -> tuple[Value, Positions]:
        """`dims` pairs dimensions of the results with those of the operand."""
        parts = (carried(self.need[y], y.type.shape, operand.type.shape, dims) for y in values_in(node.outputs))
        return operand, union(*parts)

    def _pointwise(self, node: Node) -> Needs:
        shape = node.output.type.shape
        for x in node.inputs:
            lacking = len(shape) - len(x.type.shape)
            _, positions = self._along(node, x, {dim + lacking: dim for dim in range(len(x.type.shape))})
            if (gate := self._gate(node, x)) and same_shape(x.type.shape, shape):
                mask, unread_at = gate
                sizes = enumerate(mask.type.shape, len(shape) - len(mask.type.shape))
                dims = [dim for dim, size in sizes if size != 1]
                positions = restricted(positions, shape, dims, masks.other_than, mask, unread_at)
            yield x, positions

    def _gate(self, node: Node, x: Value) -> tuple[Value, int] | None:
        """Another operand, and the value of it at which `x` does not count."""
        name, args = name_of(node), node.args
        if node.inputs.count(x) > 1:
            return None
        if name == "mul" and len(node.inputs) == 2:
            mask, unread_at = node.inputs[node.inputs[0] is x], 0
        elif name == "where" and x is not args[0]:
            mask, unread_at = args[0], int(x is args[2])
        elif name == "masked_fill" and x is args[0]:
            mask, unread_at = args[1], 1
        else:
            return None
        # A cast keeps a zero, but not a one.
        mask = before_broadcast(mask, through_casts=not unread_at)
        is_trained = mask.type.dtype.is_floating_point and mask in self._trainable
        return None if mask in self._late or is_trained else (mask, unread_at)

    def _labelled(self, x: Value, labels: Value, ignored: int) -> tuple[Value, Positions]:
        if labels in self._late:
            return x, EVERYWHERE
        return x, restricted(EVERYWHERE, x.type.shape, [0], masks.other_than, labels, ignored)

    def _batched_product(self, node: Node, left: Value, right: Value) -> Needs:
        yield self._along(node, left, {0: 0, 1: 1})
        _, positions = self._along(node, right, {0: 0, 2: 2})
        if (softmax := softmax_behind(left)) and (hiding := hidden_keys(softmax, self._late)):
            unflattened = (*softmax.output.type.shape[:-2], *right.type.shape[1:])
            positions = hiding.only_visible(positions, unflattened, len(unflattened) - 2)
        yield right, positions

    def _gathered(self, node: Node, x: Value, dim: int, index: Value) -> tuple[Value, Positions]:
        shape, index = x.type.shape, before_broadcast(index, through_casts=False)
        _, positions = self._along(node, x, _same(each for each in range(len(shape)) if each != dim))
        if (dim, len(shape)) == (1, 3) and index not in self._late and same_shape(index.type.shape, (shape[0], 1, 1)):
            positions = restricted(positions, shape, [0, 1], masks.one_of_each, shape[1], index)
        return x, positions

    def _selected(self, node: Node, x: Value, dim: int) -> tuple[Value, Positions]:
        shape = x.type.shape
        _, positions = self._along(node, x, dict(enumerate(each for each in range(len(shape)) if each != dim)))
        if name_of(node) == "select" and isinstance(node.args[2], int):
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
        hiding = HiddenKeys(masks.visible_keys, mask, rank=4)
        yield from ((x, hiding.only_visible(EVERYWHERE, x.type.shape, 2)) for x in (key, value))


def _same(dims: Iterable[int]) -> dict[int, int]:
    return {dim: dim for dim in dims}


def _permutation(node: Node) -> list[int]:
    rank = len(node.output.type.shape)
    if name_of(node) == "permute":
        return [dim % rank for dim in node.args[1]]
    first, second = (dim % max(rank, 1) for dim in node.args[1:] or (0, -1))
    return [{first: second, second: first}.get(dim, dim) for dim in range(rank)]
