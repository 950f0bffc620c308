"""Hands tensors between torch and ONNX Runtime without copying them."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ort_strategy.runtime.ort import IS_TRAINING_BUILD, bindings

OrtValue: TypeAlias = Any


def to_ort(tensors: Iterable[torch.Tensor], converted: Iterable[OrtValue] = ()) -> Any:
    values = bindings.OrtValueVector()
    for tensor in tensors:
        # DLPack would refuse strides, and silently drop torch's lazy negation.
        tensor = tensor.resolve_neg().contiguous()
        if IS_TRAINING_BUILD and tensor.dtype == torch.bool:
            # That build is older than DLPack's type for booleans.
            values.push_back(to_dlpack(tensor.view(torch.uint8)), True)
        else:
            values.push_back(to_dlpack(tensor))
    for value in converted:
        values.push_back(value)
    return values


def reusable(tensors: Iterable[torch.Tensor]) -> list[OrtValue]:
    """Tensors converted once, for any number of runs."""
    values = to_ort(tensors)
    return [values[position] for position in range(len(values))]


def to_torch(values: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = values.to_dlpacks(from_dlpack)
    for position in values.bool_tensor_indices() if IS_TRAINING_BUILD else ():
        tensors[position] = tensors[position].view(torch.bool)
    return tensors
