"""Spares a convolutional net the activations that its backward can do without."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ort_strategy.backends.cpu.images import has_image_kernels
from ort_strategy.ir import Graph, Node
from ort_strategy.ops.batch_norm import NORMALISE
from ort_strategy.ops.families import POOLING_GRADIENTS
from ort_strategy.ops.group_norm import NORMALISE_GROUPS
from ort_strategy.ops.registrations import user_symbolics

aten = torch.ops.aten


def forget_pooled_inputs(graph: Graph) -> None:
    """The gradient of pooling takes the input only for its shape."""

    def rule(node: Node) -> None:
        if node.op in POOLING_GRADIENTS and has_image_kernels(node.output.type.dtype):
            grad, x, *rest = node.args
            like = replace(x.type, order=None, dense=True)
            settings = {"dtype": like.dtype, "device": like.device}
            blank = graph.add(aten.full.default, [list(like.shape), 0], [like], node.origin, **settings).output
            node.args = (grad, blank, *rest)

    graph.rewrite(rule)


def split_norms(graph: Graph) -> None:
    """Backward has a norm's input and moments anyway. Split off, the step from them to the result can be repeated."""

    def split(node: Node) -> Sequence[Any] | None:
        is_batch_norm = node.op is aten._native_batch_norm_legit_functional.default and node.args[5]  # In training.
        if not (is_batch_norm or node.op is aten.native_group_norm.default) or node.op in user_symbolics():
            return None
        (x, weight, bias, *_), (y, mean, scale, *_) = node.args, node.outputs
        if mean.type.dtype != torch.float32 or not has_image_kernels(x.type.dtype) or 0 in x.type.shape:
            return None
        graph.nodes.append(node)
        op = NORMALISE if is_batch_norm else NORMALISE_GROUPS
        return graph.add(op, [x, weight, bias, mean, scale], [y.type], node.origin).output, *node.outputs[1:]

    graph.rewrite(split)
