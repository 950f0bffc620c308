"""Operators that torch is the right place for. They neither warn nor raise under `strict`."""

from typing import Any

import torch

from ort_strategy.ops.families import POOLING, POOLING_GRADIENTS
from ort_strategy.ops.registry import built_in

aten = torch.ops.aten


NO_IMAGE_KERNEL = "no native kernel suits this device and dtype, and stock ONNX operators are slower than torch's"

KEPT_IN_TORCH: dict[str, list[Any]] = {
    "it addresses torch's storage directly": [
        aten.as_strided.default,
        aten.as_strided_copy.default,
        aten.as_strided_scatter.default,
    ],
    "the size of its result depends on the data": [
        aten.nonzero.default,
        aten.masked_select.default,
        aten.repeat_interleave.Tensor,
        aten.bincount.default,
        aten._unique2.default,
    ],
    "torch settles ties in a way of its own": [
        aten.topk.default,
        aten.sort.default,
        aten.sort.stable,
        aten.histc.default,
    ],
    NO_IMAGE_KERNEL: [
        aten.convolution.default,
        aten.convolution_backward.default,
        *POOLING,
        *POOLING_GRADIENTS,
    ],
    "it hands a number to Python": [aten._local_scalar_dense.default],
    "torch does in one kernel what would take many operators and far more memory": [
        aten._grouped_mm.default,
        aten.im2col.default,
        aten.col2im.default,
        aten._embedding_bag.default,
        aten._embedding_bag_forward_only.default,
        aten._embedding_bag_backward.default,
        aten._embedding_bag_per_sample_weights_backward.default,
        aten._native_multi_head_attention.default,
        aten._transformer_encoder_layer_fwd.default,
        aten._cdist_forward.default,
        aten._cdist_backward.default,
        aten._pdist_forward.default,
        aten._pdist_backward.default,
        aten._ctc_loss.default,
        aten._ctc_loss_backward.default,
        aten.mkldnn_rnn_layer.default,
        aten.mkldnn_rnn_layer_backward.default,
        aten.grid_sampler_2d.default,
        aten.grid_sampler_2d_backward.default,
        aten.grid_sampler_3d.default,
        aten.grid_sampler_3d_backward.default,
    ],
}

built_in.keep_in_torch(KEPT_IN_TORCH)
