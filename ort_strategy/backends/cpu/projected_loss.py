"""Fuses cross-entropy with the projection that makes its logits, so that their gradient never exists whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ort_strategy.backends.cpu.cross_entropy import (
    PROJECTED_CROSS_ENTROPY_GRADIENT,
    SCALE_NONZEROS,
)
from ort_strategy.backends.cpu.matrices import RESHAPES, Matrix
from ort_strategy.ir import Graph, Node, Origin, Shape, TensorType, Value, numel, same_shape, same_size
from ort_strategy.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT, PROJECTED_CROSS_ENTROPY
from ort_strategy.ops.families import MATRIX_PRODUCTS
from ort_strategy.ops.registrations import user_symbolics

aten = torch.ops.aten


def drop_logits(graph: Graph) -> None:
    """On a joint graph: where only the loss reads the logits, they are made and dropped a band at a time."""
    if losses := _nodes_to_fuse(graph, CROSS_ENTROPY):
        editor = _Editor(graph, losses[0].output.type.device)
        for loss in losses:
            _drop_logits_of(loss, editor)
        editor.finish()


def fuse_logit_gradients(graph: Graph) -> None:
    """On a backward graph: where the logits are kept, their gradient is made and used a piece at a time."""
    if not (gradients := _nodes_to_fuse(graph, CROSS_ENTROPY_GRADIENT)):
        return
    editor = _Editor(graph, gradients[0].output.type.device)
    for gradient in gradients:
        if uses := _uses_of(gradient, editor):
            editor.origin = gradient.origin
            # The weight's gradient is the product with the features, and the other way round.
            operands = [editor.value_of(use.operand) if use else None for use in (uses.weight, uses.features)]
            arguments = [*gradient.args, *operands, [use is not None for use in uses]]
            editor.replace(uses, editor.add(PROJECTED_CROSS_ENTROPY_GRADIENT, arguments, uses.shapes, gradient.kwargs))
    editor.finish()


def _nodes_to_fuse(graph: Graph, op: Any) -> list[Node]:
    if not user_symbolics().keys().isdisjoint(MATRIX_PRODUCTS):
        return []
    return [node for node in graph.nodes if node.op is op]


def _drop_logits_of(loss: Node, editor: "_Editor") -> None:
    logits, labels = Matrix.of(loss.args[0]).source(), loss.args[1]
    projection = logits.value.node
    if not projection or not _is_projection(projection, logits):
        return
    others = [node for node, _ in logits.readers(editor.users) if node is not loss]
    if [node.op for node in others] not in ([], [CROSS_ENTROPY_GRADIENT]):
        return
    *bias, left, right = projection.args
    features, weight = Matrix.of(left), Matrix.of(right, transposed=True)
    uses = _uses_of(others[0], editor) if others else None
    if others and not (uses and uses.belong_to(features, weight)):
        return

    editor.origin = loss.origin
    operands = [left, editor.value_of(weight), bias[0] if bias else None, labels]

    def project(scales: Value | None, shapes: Sequence[Shape | None] = (None,) * 3) -> tuple[Any, ...]:
        arguments = [*operands, scales, [shape is not None for shape in shapes]]
        return editor.add(PROJECTED_CROSS_ENTROPY, arguments, [labels.type.shape, *shapes], loss.kwargs)

    if uses and (factor := _common_factor(others[0].args[0])):
        # For a sum or a mean, forward makes the gradients while it has the logits, and backward only scales them.
        losses, *unscaled = project(None, uses.shapes)
        editor.origin = others[0].origin
        editor.replace(uses, [x and editor.add(SCALE_NONZEROS, [x, factor], [x.type.shape])[0] for x in unscaled])
    else:
        losses = project(None)[0]
        if uses:
            editor.origin = others[0].origin
            editor.replace(uses, project(others[0].args[0], uses.shapes)[1:])
    editor.stand_ins[loss.output] = losses


def _is_projection(node: Node, logits: Matrix) -> bool:
    if node.op not in MATRIX_PRODUCTS or logits.transposed or not logits.is_flat:
        return False
    is_unscaled = all(factor == 1 for factor in node.kwargs.values())
    return is_unscaled and all(same_shape(bias.type.shape, logits.shape[1:]) for bias in node.args[:-2])


def _common_factor(scales: Value) -> Value | None:
    """The one number that all the scales are, if the graph shows it."""
    while scales.node and (scales.op is aten.expand.default or scales.op in RESHAPES):
        scales = scales.node.args[0]
    return scales if scales.type.shape == () else None


@dataclass(frozen=True)
class _Product:
    """A product of the logits' gradient with `operand`, which gives `result`."""

    operand: Matrix
    result: Matrix


class _Uses(NamedTuple):
    """Where a graph computes the gradients of the projection's three operands."""

    features: _Product | None = None
    weight: _Product | None = None
    bias: Matrix | None = None

    @property
    def results(self) -> list[Matrix | None]:
        return [*(use.result if use else None for use in (self.features, self.weight)), self.bias]

    @property
    def shapes(self) -> list[Shape | None]:
        return [result.shape if result else None for result in self.results]

    def belong_to(self, features: Matrix, weight: Matrix) -> bool:
        """A custom backward may multiply by other tensors than forward did."""
        pairs = ((self.features, weight), (self.weight, features))
        return all(use is None or use.operand.source() == operand.source() for use, operand in pairs)


def _uses_of(gradient: Node, editor: "_Editor") -> _Uses | None:
    """None unless the logits' gradient is read by the backward of one projection, and by nothing else."""
    found: dict[str, Any] = {}
    for node, matrix in Matrix.of(gradient.output).readers(editor.users):
        if node.op is aten.mm.default and matrix.is_flat and not editor.gradients.issuperset(node.inputs):
            is_right = node.args[1] is matrix.value
            role = "features" if is_right == matrix.transposed else "weight"
            use: Any = _Product(Matrix.of(node.args[not is_right], is_right), Matrix.of(node.output, is_right))
        elif _sums_rows(node, matrix):
            role, use = "bias", Matrix(node.output, matrix.shape[1:])
        else:
            return None
        if found.setdefault(role, use) is not use:
            return None
    uses = _Uses(**found)
    widths = [use.operand.shape[1] for use in (uses.features, uses.weight) if use]
    return uses if widths and same_size(widths[0], widths[-1]) else None


def _sums_rows(node: Node, matrix: Matrix) -> bool:
    if node.op is not aten.sum.dim_IntList or matrix.transposed or node.output.type.dtype != torch.float32:
        return False
    shape, classes = matrix.value.type.shape, matrix.shape[1]
    keeps_last = bool(node.args[1]) and all(dim % len(shape) != len(shape) - 1 for dim in node.args[1])
    return keeps_last and same_size(shape[-1], classes) and same_size(numel(node.output.type.shape), classes)


class _Editor:
    """Adds float32 nodes wherever they are first needed, and has their results stand in for old values."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self.users, caller = graph.users(), Node(None, tuple(graph.outputs), {}, ())
        """The graph's caller counts as a user of its outputs."""
        for output in caller.inputs:
            self.users[output].append(caller)
        self.gradients = graph.downstream(node.output for node in graph.nodes if node.op is CROSS_ENTROPY_GRADIENT)
        self.origin = Origin()
        self.stand_ins: dict[Value, Value] = {}

    def add(
        self, op: Any, arguments: Sequence[Any], shapes: Sequence[Shape | None], keywords: dict[str, Any] | None = None
    ) -> tuple[Any, ...]:
        results = (None if shape is None else Value(TensorType(torch.float32, shape, self._device)) for shape in shapes)
        self._graph.nodes.append(Node(op, tuple(arguments), dict(keywords or {}), tuple(results), self.origin))
        return self._graph.nodes[-1].outputs

    def value_of(self, matrix: Matrix) -> Value:
        return self._transposed(matrix.value) if matrix.transposed else matrix.value

    def replace(self, uses: _Uses, gradients: Sequence[Any]) -> None:
        for old, new in zip(uses.results, gradients, strict=True):
            if old:
                shape = old.value.type.shape
                if old.transposed:
                    (new,) = self.add(aten.clone.default, [self._transposed(new)], [shape])
                self.stand_ins[old.value] = self.add(aten.view.default, [new, list(shape)], [shape])[0]

    def finish(self) -> None:
        self._graph.reconnect(self.stand_ins)

    def _transposed(self, x: Value) -> Value:
        return self.add(aten.t.default, [x], [x.type.shape[::-1]])[0]
