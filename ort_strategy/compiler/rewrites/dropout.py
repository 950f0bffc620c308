"""Dropout as a product with a mask that needs no activation to be drawn."""

from collections.abc import Callable

import torch
from torch import Tensor

from ort_strategy.options import Options
from ort_strategy.runtime.target import Target
from ort_strategy.symbolics.random import DROPOUT_MASK, SEED


def dropout(
    options: Options, target: Target, original: Callable[..., Tensor], x: Tensor, p: float, train: bool
) -> Tensor:
    if not train or p == 0:
        return x  # As in eager. The decomposition gives a copy, which a later change in place would tell apart.
    if p == 1:
        return x * 0  # Eager draws nothing here, and the operator's decomposition would.
    if not 0 < p < 1 or not x.is_floating_point():
        return original(x, p, train)
    p = float(p)
    if target.kernels and x.device == target.device and not options.torch_rng:
        # Backward draws the same mask again from the seed, so none is stored.
        mask = DROPOUT_MASK(SEED(), x.shape, p)
    elif x.device.type == "cpu":
        # Eager's own draw, in the order of memory. It depends on no value, so it does not split the session.
        order = torch.empty_like(x).dim_order()
        mask = torch.empty([x.shape[dim] for dim in order], dtype=torch.bool, device=x.device).bernoulli_(1 - p)
        mask = mask.permute([order.index(dim) for dim in range(x.dim())])
    else:
        return original(x, p, train)
    return x * (mask.to(x.dtype) / (1 - p))
