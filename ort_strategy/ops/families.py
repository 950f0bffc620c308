"""Sets of ATen operators that several passes treat alike."""

import torch

aten = torch.ops.aten

MATRIX_PRODUCTS = {aten.mm.default, aten.addmm.default}
PRODUCTS = {*MATRIX_PRODUCTS, aten.bmm.default, aten.baddbmm.default}
CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}

_POOLING = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "avg_pool{}d", "_adaptive_avg_pool{}d")
POOLING = {getattr(aten, kind.format(axes)).default for kind in _POOLING for axes in (2, 3)}
POOLING_GRADIENTS = {getattr(aten, f"{kind.format(axes)}_backward").default for kind in _POOLING for axes in (2, 3)}
