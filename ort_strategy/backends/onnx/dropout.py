"""Dropout on the CPU, as a product with a mask that needs no activation to be drawn."""

import torch
from torch import Tensor

from ort_strategy.backends.substitutes.dropout import dropout_substitute
from ort_strategy.ops.backend import Backend
from ort_strategy.ops.random import DROPOUT_MASK, SEED
from ort_strategy.options import Options


@dropout_substitute
def dropout(options: Options, backend: Backend, x: Tensor, p: float) -> Tensor | None:
    if x.device != backend.device:
        return None
    if backend.fuses and not options.torch_rng:
        # Backward draws the same mask again from the seed, so none is stored.
        mask = DROPOUT_MASK(SEED(), x.shape, p)
    else:
        # Eager's own draw, in the order of memory. It depends on no value, so it does not split the session.
        order = torch.empty_like(x).dim_order()
        mask = torch.empty([x.shape[dim] for dim in order], dtype=torch.bool, device=x.device).bernoulli_(1 - p)
        mask = mask.permute([order.index(dim) for dim in range(x.dim())])
    return x * (mask.to(x.dtype) / (1 - p))
