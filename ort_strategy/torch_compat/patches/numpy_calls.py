"""NumPy in traced code. Dynamo computes it with torch, whose types differ from NumPy's.

Only arithmetic on scalars stays in a graph, as in `x / np.sqrt(width)`. Anything else is left to NumPy itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.utils import to_numpy_helper
from torch._dynamo.variables import NumpyNdarrayVariable

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import around

_PYTHONS_DTYPES = (torch.float64, torch.int64, torch.bool)


@contextlib.contextmanager
def numpy_traced_only_for_scalars() -> Iterator[None]:
    def make(original: Callable[..., None], variable: Any, proxy: Any, **options: Any) -> None:
        original(variable, proxy, **options)
        value = proxy.node.meta.get("example_value")
        is_scalar = isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype in _PYTHONS_DTYPES
        is_in_place = any(x.meta.get("example_value") is value for x in proxy.node.all_input_nodes)
        if proxy.node.op != "placeholder" and (is_in_place or not is_scalar):
            break_graph("NumPy computes more than a scalar")

    def load_import(original: Callable[..., None], codegen: PyCodegen, module: str, name: str) -> None:
        original(codegen, *((__name__, as_scalar.__name__) if name == to_numpy_helper.__name__ else (module, name)))

    with around(NumpyNdarrayVariable, "__init__", make), around(PyCodegen, "load_import_from", load_import):
        yield


def as_scalar(result: Any) -> Any:
    """Dynamo would hand Python an array of no dimensions, which is mutable and has no hash."""
    value = to_numpy_helper(result)
    return value[()] if isinstance(value, numpy.ndarray) and value.ndim == 0 else value
