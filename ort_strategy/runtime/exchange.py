"""Hands tensors between torch and ONNX Runtime without copying them."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ort_strategy.runtime.ort import bindings

OrtValue: TypeAlias = Any

# Older releases lack DLPack's type for booleans, and pass them as bytes with a flag.
_FLAGS_BOOLEANS = hasattr(bindings.OrtValueVector, "bool_tensor_indices")


def to_ort(tensors: Iterable[torch.Tensor]) -> list[OrtValue]:
    # DLPack would refuse strides, and silently drop torch's lazy negation.
    dense = [tensor.resolve_neg().contiguous() for tensor in tensors]
    if not _FLAGS_BOOLEANS:
        return list(map(bindings.OrtValue.from_dlpack, map(to_dlpack, dense)))
    flagged = [(x.view(torch.uint8), True) if x.dtype == torch.bool else (x, False) for x in dense]
    return [bindings.OrtValue.from_dlpack(to_dlpack(x), is_bool) for x, is_bool in flagged]


def vector_of(values: Iterable[OrtValue]) -> Any:
    vector = bindings.OrtValueVector()
    append = vector.push_back
    for value in values:
        append(value)
    return vector


def to_torch(values: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = values.to_dlpacks(from_dlpack)
    for position in values.bool_tensor_indices() if _FLAGS_BOOLEANS else ():
        tensors[position] = tensors[position].view(torch.bool)
    return tensors
