"""Telling batch and length from feature sizes, so that the first export serves every batch.

A wrong guess is never a wrong result. A size taken as symbolic becomes fixed as soon as it meets a weight, and one
taken as fixed becomes symbolic at the export that its first change causes.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import torch
from torch import nn

from ort_strategy.dynamo.subclasses import is_subclass
from ort_strategy.torch_compat.shapes import SYMBOLIC_MARK

_MAX_DEPTH = 4
_MAX_ITEMS = 256


@contextlib.contextmanager
def symbolic_sizes(
    frame_locals: Mapping[str, object], model: nn.Module | None, *, resumed: bool, resized: bool
) -> Iterator[None]:
    """While a frame is converted, mark the sizes of its inputs that are likely to change.

    `resized` says that one side of an image has changed, so the others are likely to follow.
    """
    tensors = tensors_of(frame_locals)
    weights = [] if model is None else [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    features = {size for weight in weights for size in weight.shape}
    lengths = {tensor.shape[dim] for tensor in tensors for dim in _varying_dims(tensor, features) if dim > 0}
    marked = [tensor for tensor in tensors if not hasattr(tensor, SYMBOLIC_MARK)]
    for tensor in marked:
        # A float mask looks like features, but fixing its length would fix that of the tokens too.
        dims = _varying_dims(tensor, features) | {dim for dim, size in enumerate(tensor.shape) if size in lengths}
        dims |= set(range(2, tensor.ndim)) if resized and tensor.ndim > 3 else set()
        setattr(tensor, SYMBOLIC_MARK, dims - set(getattr(tensor, "_dynamo_static_indices", ())))
    # After a graph break, sizes that were read before it arrive as plain integers.
    sizes = lengths | {tensor.shape[0] for tensor in tensors if tensor.ndim} if resumed else set()
    names = [name for name, value in frame_locals.items() if type(value) is int and value in sizes and value > 1]
    try:
        with symbolic_integers(re.escape(f"L[{name!r}]") for name in names):
            yield
    finally:
        for tensor in marked:
            delattr(tensor, SYMBOLIC_MARK)


def tensors_of(frame_locals: Mapping[str, object]) -> list[torch.Tensor]:
    """Those that a frame is given, directly or in containers."""
    return list({id(tensor): tensor for tensor in _tensors_in(frame_locals.values(), _MAX_DEPTH)}.values())


def symbolic_integers(patterns: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Within this block, the integers whose place matches a pattern, such as `L['self'].step`, are graph inputs."""
    sources = ",".join([torch.compiler.config.dynamic_sources, *patterns])
    return torch.compiler.config.patch(dynamic_sources=sources)  # type: ignore[attr-defined]


def _varying_dims(tensor: torch.Tensor, features: set[int]) -> set[int]:
    if not (tensor.is_floating_point() or tensor.is_complex()):  # Tokens, labels and masks.
        return set(range(tensor.ndim)) if tensor.dtype is not torch.uint8 or tensor.ndim <= 2 else {0}
    if tensor.ndim not in (2, 3):  # Images keep their size.
        return {0} if tensor.ndim else set()
    unknown = {dim for dim, size in enumerate(tensor.shape) if features and size not in features}
    return {0, 1} | unknown if tensor.ndim == 3 else {0} | unknown


def _tensors_in(values: Iterable[object], depth: int) -> Iterator[torch.Tensor]:
    for value in islice(values, _MAX_ITEMS):
        if isinstance(value, torch.Tensor):
            is_ordinary = type(value) is torch.Tensor or is_subclass(value)
            if is_ordinary and value.layout is torch.strided and not value.is_nested:
                yield value
        elif depth == 0 or isinstance(value, nn.Module | type):
            continue
        elif isinstance(value, Mapping):
            yield from _tensors_in(value.values(), depth - 1)
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value, depth - 1)
        elif dataclasses.is_dataclass(value):
            fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
            yield from _tensors_in(fields, depth - 1)
