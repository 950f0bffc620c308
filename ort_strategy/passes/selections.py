"""Moves a selection such as `hidden[:, 0]` ahead of the operators that treat every position alike.

A classifier reads one token of the last layer, so most of that layer need not be computed for the others. This works on
Dynamo's graph, before autograd, so that backward shrinks with forward.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

_POINTWISE = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pow),
    *(torch.pow, torch.relu, torch.sigmoid, torch.tanh, F.dropout, F.gelu, F.relu, F.silu),
}
_IN_PLACE_POSITION = {F.dropout: 3, F.relu: 1, F.silu: 1}
_RESHAPE_IN_PLACE = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}


class _Selection(NamedTuple):
    dim: int
    """Counted from the end, so that it survives broadcasting."""
    position: int


def select_early(module: fx.GraphModule, may_redraw: bool) -> None:
    """Rewrite `module` in place. `may_redraw` allows dropout to draw other numbers than eager's."""
    if any(node.op == "call_method" and node.target in _RESHAPE_IN_PLACE for node in module.graph.nodes):
        return  # Dynamo records only the last shape of such a tensor.
    wanted: defaultdict[fx.Node, set[_Selection | None]] = defaultdict(set)
    """What the readers of each value need of it. None is all of it."""
    reads: dict[fx.Node, tuple[_Selection, Sequence[fx.Node]]] = {}
    narrowed: set[fx.Node] = set()
    for node in reversed(module.graph.nodes):
        selection = next(iter(wanted[node])) if len(wanted[node]) == 1 else None
        if selection and _mixed_dims(node) < -selection.dim and (may_redraw or not _draws(node)):
            narrowed.add(node)
            reads[node] = selection, [x for x in _rowwise_operands(node) if not _is_broadcast(x, selection.dim)]
        elif selection := _selection_made_by(node):
            reads[node] = selection, node.all_input_nodes[:1]
        for operand in node.all_input_nodes:
            wanted[operand].add(selection if node in reads and operand in reads[node][1] else None)

    for node, (selection, operands) in reads.items():
        if node in narrowed:
            for operand in operands:
                if operand not in narrowed:
                    node.replace_input_with(operand, _narrow(operand, selection, before=node))
        elif operands[0] in narrowed:
            indices = list(_indices(node))
            indices[len(_shape(operands[0])) + selection.dim] = 0
            node.update_arg(1, tuple(indices))
    if narrowed:
        module.recompile()


def _selection_made_by(node: fx.Node) -> _Selection | None:
    if node.op != "call_function" or node.target is not operator.getitem or not _hides_its_strides(node):
        return None
    shape, indices = _shape(node.args[0]), _indices(node)
    if not shape or not all(type(index) in (int, slice) for index in indices):
        return None
    found = (_Selection(dim - len(shape), index) for dim, index in enumerate(indices) if isinstance(index, int))
    selection = next(found, None)
    return selection if selection and not _is_broadcast(node.all_input_nodes[0], selection.dim) else None


def _indices(getitem: fx.Node) -> tuple[Any, ...]:
    return getitem.args[1] if isinstance(getitem.args[1], tuple) else (getitem.args[1],)


def _hides_its_strides(node: fx.Node) -> bool:
    """What is selected early has no gaps, and so `contiguous` or `reshape` would no longer copy it."""
    # Dropout can return its input.
    return all(_rowwise_operands(x) and (x.target is not F.dropout or _hides_its_strides(x)) for x in node.users)


def _rowwise_operands(node: fx.Node) -> list[fx.Node]:
    """The operands whose rows correspond to the result's. Empty for an operator that is not known to have any."""
    if node.op != "call_function" or not node.args or "out" in node.kwargs or _is_in_place(node):
        return []
    if not all(map(_is_plain, node.all_input_nodes)):
        return []
    if node.target is F.dropout and _requires_grad(node) != _requires_grad(node.args[0]):
        return []  # Under `no_grad` it can return its input, history and all, which a selection would not.
    if node.target in _POINTWISE:
        return node.all_input_nodes
    if node.target not in (F.linear, F.layer_norm, F.rms_norm) or len(node.args) < 2:
        return []
    rows, *others = (*node.args, *node.kwargs.values())
    ranks = [len(_shape(other)) for other in others]
    is_usual = node.target is not F.linear or (ranks[0] == 2 and all(rank < 2 for rank in ranks[1:]))
    return [rows] if is_usual and isinstance(rows, fx.Node) and rows not in others else []


def _mixed_dims(node: fx.Node) -> float:
    """How many trailing dimensions the operator needs whole."""
    if not _rowwise_operands(node):
        return float("inf")
    if node.target in (F.layer_norm, F.rms_norm):
        return len(node.args[1]) if isinstance(node.args[1], Sequence) else float("inf")
    return int(node.target is F.linear)


def _argument(node: fx.Node, position: int, name: str, default: Any) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _is_in_place(node: fx.Node) -> bool:
    return node.target in _IN_PLACE_POSITION and _argument(node, _IN_PLACE_POSITION[node.target], "inplace", False)


def _draws(node: fx.Node) -> bool:
    return node.target is F.dropout and _argument(node, 2, "training", True) and _argument(node, 1, "p", 0.5) != 0


def _requires_grad(node: Any) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def _is_plain(node: fx.Node) -> bool:
    """Whether `node` is known to be a number or a dense tensor."""
    example = node.meta.get("example_value")
    if isinstance(example, torch.Tensor):
        return example.layout == torch.strided and not example.is_nested
    return isinstance(example, torch.SymInt | torch.SymFloat)


def _shape(item: Any) -> Sequence[Any]:
    """Empty for anything but a dense tensor."""
    return getattr(item.meta["example_value"], "shape", ()) if isinstance(item, fx.Node) and _is_plain(item) else ()


def _is_broadcast(operand: fx.Node, dim: int) -> bool:
    shape = _shape(operand)
    return len(shape) < -dim or (isinstance(shape[dim], int) and shape[dim] == 1)


def _narrow(operand: fx.Node, selection: _Selection, before: fx.Node) -> fx.Node:
    """Taken just before its use, so that it has the same grad mode."""
    graph = before.graph
    with graph.inserting_before(before):
        selected = graph.call_method("select", (operand, *selection))
        narrowed = graph.call_method("unsqueeze", (selected, selection.dim))
    for node in (selected, narrowed):
        node.meta.update({key: value for key, value in before.meta.items() if key != "example_value"})
    return narrowed
