"""Hands tensors between torch and ONNX Runtime without copying them."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import to_dlpack

from ort_strategy.runtime.ort import bindings
from ort_strategy.torch_compat.private import from_capsule

OrtValue: TypeAlias = Any

# Older releases lack DLPack's type for booleans, and pass them as bytes with a flag.
_FLAGS_BOOLEANS = hasattr(bindings.OrtValueVector, "bool_tensor_indices")


def to_ort(tensors: Sequence[torch.Tensor]) -> Iterator[OrtValue]:
    # DLPack would refuse strides, and silently drop torch's lazy negation.
    if any(map(torch.Tensor.is_neg, tensors)):
        tensors = [x.resolve_neg() for x in tensors]
    if not all(map(torch.Tensor.numel, tensors)):  # To torch, an empty tensor is contiguous whatever its strides.
        tensors = [x if x.numel() else x.new_empty(x.shape) for x in tensors]
    dense = map(torch.Tensor.contiguous, tensors)
    if not _FLAGS_BOOLEANS:
        return map(bindings.OrtValue.from_dlpack, map(to_dlpack, dense))
    flagged = ((x.view(torch.uint8), True) if x.dtype == torch.bool else (x, False) for x in dense)
    return (bindings.OrtValue.from_dlpack(to_dlpack(x), is_bool) for x, is_bool in flagged)


def to_torch(values: Any) -> list[torch.Tensor]:
    """From an `OrtValueVector`."""
    tensors: list[torch.Tensor] = values.to_dlpacks(from_capsule)
    for position in values.bool_tensor_indices() if _FLAGS_BOOLEANS else ():
        tensors[position] = tensors[position].view(torch.bool)
    return tensors
