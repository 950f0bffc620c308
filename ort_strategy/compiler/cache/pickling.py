"""Pickles plans and graphs, which name torch's operators."""

import functools
import io
import pickle
from typing import Any

import torch

from ort_strategy.compiler.cache.description import Uncacheable, is_operator, operator_name


def dumps(item: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(item)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if is_operator(item):
            return _operator, (operator_name(item),)
        if isinstance(item, torch.nn.Module | torch.Tensor) and type(item) is not torch.Tensor:
            raise Uncacheable(f"it holds a {type(item).__name__}")
        return NotImplemented


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)
