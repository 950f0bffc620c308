"""Dropout as a product with a mask that a kernel draws from a seed, again in backward, so that none is stored."""

import torch
from torch import Tensor

from ort_strategy.backends.substitutes.dropout import dropout_substitute
from ort_strategy.ir import computing_dtype
from ort_strategy.ops.backend import Backend, can_fuse
from ort_strategy.ops.random import DROPOUT_MASK
from ort_strategy.options import Options


@dropout_substitute
def dropout(options: Options, backend: Backend, x: Tensor, p: float) -> Tensor | None:
    if options.torch_rng or not can_fuse(backend, x):
        return None
    # The seed is drawn on the device, so the host does not wait for it, and each replay of a CUDA graph gets another.
    seed = torch.randint(torch.iinfo(torch.int64).max, (), device=x.device)
    # As in eager on a GPU, the factor is not rounded to half precision.
    wide = computing_dtype(x.dtype)
    return (x.to(wide) * (DROPOUT_MASK(seed, x.shape, p).to(wide) * (1 / (1 - p)))).to(x.dtype)
