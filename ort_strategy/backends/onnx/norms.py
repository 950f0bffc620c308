"""Norms of a half-precision tensor with float32 parameters, which autocast leads to on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_strategy.ops.backend import Backend
from ort_strategy.options import Options


def in_float32(
    options: Options, backend: Backend, original: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Eager computes in float32 and keeps its statistics so, but tracing would have them rounded to half."""
    others = {each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    if x.device.type == "cpu" and x.dtype in (torch.bfloat16, torch.float16) and others == {torch.float32}:
        return original(x.float(), *args, **kwargs).to(x.dtype)
    return original(x, *args, **kwargs)
