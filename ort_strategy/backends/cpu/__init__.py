"""The CPU with the package's native kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ort_strategy.backends.cpu import (
    attention,
    convolution,
    division,
    doubles,
    embeddings,
    grouped_products,
    pooling,
    projected_loss,
    recomputed_images,
    recurrent,
    resizing,
    stock,
)
from ort_strategy.backends.cpu.bfloat16 import Bfloat16
from ort_strategy.backends.cpu.comparisons import compare_positions_as_floats
from ort_strategy.backends.cpu.images import save_float32_images, save_images
from ort_strategy.backends.cpu.lines import use_line_kernels
from ort_strategy.backends.cpu.products import skip_padding, use_native_products
from ort_strategy.backends.cpu.rows import fuse_rows, store_halves
from ort_strategy.backends.cpu.symbolics import native, tuned
from ort_strategy.backends.cpu.threads import KernelProvider
from ort_strategy.backends.onnx import OnnxBackend
from ort_strategy.backends.substitutes.cross_entropy import cross_entropy
from ort_strategy.ir import HALF_DTYPES, VIEWS, Node, values_in
from ort_strategy.ops.backend import Passes, Substitute
from ort_strategy.ops.onnx_types import ONNX_DTYPES
from ort_strategy.passes.halves import save_halves
from ort_strategy.passes.recomputation import repeat_cheap_activations
from ort_strategy.torch_compat.operators import has_tag, is_view

__all__ = [
    "Bfloat16",
    "CpuBackend",
    "KernelProvider",
    "convolution",
    "division",
    "doubles",
    "grouped_products",
    "pooling",
    "stock",
]

aten = torch.ops.aten

_PORTABLE = Passes(
    joint=[projected_loss.drop_logits],
    backward=[projected_loss.fuse_logit_gradients],
    lowered=[
        embeddings.fold_addends,
        embeddings.fold_gathers,
        compare_positions_as_floats,
        use_line_kernels,
        store_halves,
        fuse_rows,
    ],
)
_TUNED = Passes(
    joint=[
        *_PORTABLE.joint,
        recomputed_images.forget_pooled_inputs,
        recomputed_images.split_norms,
        repeat_cheap_activations,
        save_halves,
    ],
    partitioned=[save_images],
    forward=[skip_padding],
    backward=_PORTABLE.backward,
    lowered=[use_native_products, *_PORTABLE.lowered],
)
_WITH_TORCHS_HALVES = replace(_TUNED, partitioned=[save_float32_images])
_TUNED_SYMBOLICS = native | tuned


@dataclass(frozen=True)
class CpuBackend(OnnxBackend):
    """What the native kernels do not take goes to stock operators."""

    provider: KernelProvider
    bfloat16: Bfloat16
    fuses = True

    @property
    def substitutes(self) -> Mapping[Any, Substitute]:
        return {
            aten.cross_entropy_loss.default: cross_entropy,
            aten.scaled_dot_product_attention.default: attention.attention,
            **recurrent.SUBSTITUTES,
            **resizing.SUBSTITUTES,
            **super().substitutes,
        }

    @property
    def symbolics(self) -> Mapping[Any, Any]:
        return _TUNED_SYMBOLICS if self._is_tuned else native

    @property
    def passes(self) -> Passes:
        if not self._is_tuned:
            return _PORTABLE
        return _WITH_TORCHS_HALVES if self.bfloat16 is Bfloat16.TORCH else _TUNED

    def check(self, node: Node, lowered: Sequence[Node], *, custom: bool) -> None:
        """Only native kernels read a view of halves, and they do so in place. Stock operators lack some such views."""
        asked = [x for x in lowered if not (x.op in VIEWS and x.output.type.dtype in HALF_DTYPES)]
        super().check(node, asked, custom=custom)

    def calls_in_session(self, node: Node) -> bool:
        """The Aten kernel lends torch the session's memory, and copies the results into it."""
        results = values_in(node.outputs)
        types = [value.type for value in [*node.inputs, *results]]
        if not (node.inputs and results and hasattr(node.op, "overloadpacket")) or is_view(node.op):
            return False
        # Operands keep their order in memory but lose their gaps, and outside ATen they are contiguous copies.
        is_aten = node.op.namespace == "aten"
        has_same_strides = all(x.type.dense and (is_aten or not x.type.order) for x in node.inputs)
        takes_any_strides = is_aten and has_tag(node.op, torch.Tag.pointwise)
        is_storable = all(x.dtype in ONNX_DTYPES and x.device == self.device for x in types)
        return (has_same_strides or takes_any_strides) and is_storable

    @property
    def _is_tuned(self) -> bool:
        """For the other CPUs, ONNX Runtime has products and torch has convolutions that are tuned for each."""
        return self.provider.kernels.isa != "portable"
