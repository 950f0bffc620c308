"""Saves images for backward with their channels last, as the kernels leave them, rather than with eager's strides."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ort_strategy.ir import Graph, Node, Origin, Value, values_in
from ort_strategy.ir.layout import channels_first, channels_last, root_of
from ort_strategy.ops import symbolic_for
from ort_strategy.passes.partition import Backward
from ort_strategy.torch_compat.operators import has_tag

aten = torch.ops.aten

# Beside the pointwise operators.
_KEEP_IMAGES = {
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._to_copy.default,
    aten.alias.default,
    aten.cat.default,
    aten.constant_pad_nd.default,
    aten.detach.default,
    aten.native_group_norm.default,
    aten.reflection_pad1d.default,
    aten.reflection_pad2d.default,
    aten.replication_pad1d.default,
    aten.replication_pad2d.default,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.dim,
    aten.unsqueeze.default,
}


def save_channels_last(forward: Graph, backward: Backward, images_of: Callable[[Node], list[Value]]) -> None:
    """`images_of` gives the results, and any operands, that the back end's kernel for a node has channels last.

    Both graphs get a transposition, which lowering makes free. An operator left in torch sees eager's strides.
    """
    first_saved = len(forward.outputs) - backward.saved
    images = _likely_images(forward, images_of) - set(map(root_of, values_in(forward.outputs[:first_saved])))
    graph, restored = backward.graph, {}
    nodes, graph.nodes = graph.nodes, []
    for position, value in enumerate(forward.outputs[first_saved:]):
        if value.node and value in images and value.type.order is None and value.type.dense:
            rank, origin = len(value.type.shape), value.node.origin
            forward.outputs[first_saved + position] = saved = _transposed(forward, value, channels_last(rank), origin)
            old, graph.inputs[position] = graph.inputs[position], Value(saved.type)
            restored[old] = _transposed(graph, graph.inputs[position], channels_first(rank), origin)
    graph.nodes += nodes
    graph.reconnect(restored)


def _likely_images(graph: Graph, images_of: Callable[[Node], list[Value]]) -> set[Value]:
    """The values that lowering will give their channels last. A wrong guess costs only a copy."""
    images: set[Value] = set()
    for node in graph.nodes:
        keeps = node.op in _KEEP_IMAGES or (has_tag(node.op, torch.Tag.pointwise) and symbolic_for(node.op))
        found = values_in(node.outputs) if keeps and not images.isdisjoint(node.inputs) else images_of(node)
        images.update(value for value in found if len(value.type.shape) > 2)
    return images


def _transposed(graph: Graph, value: Value, order: tuple[int, ...], origin: Origin) -> Value:
    result = replace(value.type, shape=tuple(value.type.shape[dim] for dim in order))
    view = replace(result, order=tuple(map(order.index, range(len(order)))))
    permuted = graph.add(aten.permute.default, [value, list(order)], [view], origin).output
    return graph.add(aten.clone.default, [permuted], [result], origin, memory_format=torch.contiguous_format).output
