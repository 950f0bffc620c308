"""Runs one native node in an ONNX Runtime session, on torch tensors."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from emulation import EmulatedPython
from node_session import run_model
from onnx import TensorProto, helper

from ort_strategy.ir import NATIVE_DOMAIN
from ort_strategy.runtime.native import KernelLibrary, bfloat16_level, usable_libraries
from ort_strategy.runtime.ort import onnxruntime

# The scripts in .ci/ name one library to test in place of the installed ones, and may name a Python that can load it.
_LIBRARIES, _RUNNERS = usable_libraries(), {}
if _path := os.environ.get("KERNELS_UNDER_TEST"):
    _LIBRARIES = [KernelLibrary(Path(_path).resolve(strict=True), Path(_path).stem.removeprefix("kernels_"))]
    if _command := os.environ.get("KERNELS_PYTHON"):
        _RUNNERS[_LIBRARIES[0]] = EmulatedPython(_command).run_model

# Gives a test the argument `library`, once for each instruction set. With none built, the test is skipped.
each_library = pytest.mark.parametrize("library", _LIBRARIES, ids=lambda library: library.isa)
# The same for the bfloat16 kernels. Only the AVX-512 library needs the CPU's instructions; the others emulate them.
each_bfloat16_library = pytest.mark.parametrize(
    "library",
    [library for library in _LIBRARIES if library.isa != "avx512" or bfloat16_level()],
    ids=lambda library: library.isa,
)


def strided(view):
    """The two inputs, buffer and layout, that stand for a view."""
    if view is None:
        return None, None
    buffer = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage())
    return buffer, torch.tensor([view.storage_offset(), *view.shape, *view.stride()])


def run_node(library, op, inputs, outputs=(torch.float32,), threads=2, **attributes):
    """The results of `op`, given its inputs and the dtypes of its outputs. None leaves either out."""
    given = {f"x{i}": x.detach().contiguous() for i, x in enumerate(inputs) if x is not None}
    # NumPy has no bfloat16, so such a tensor is cast inside the model.
    halves = [name for name, x in given.items() if x.dtype == torch.bfloat16]
    casts = [helper.make_node("Cast", [f"wide_{name}"], [name], to=TensorProto.BFLOAT16) for name in halves]
    feeds = {f"wide_{name}": given.pop(name).float().numpy() for name in halves}
    feeds |= {name: x.numpy() for name, x in given.items()}
    wanted = {f"y{i}": dtype for i, dtype in enumerate(outputs) if dtype is not None}
    narrow = [name for name, dtype in wanted.items() if dtype == torch.bfloat16]
    casts += [helper.make_node("Cast", [name], [f"wide_{name}"], to=TensorProto.FLOAT) for name in narrow]
    dtypes = dict((f"wide_{name}", torch.float32) if name in narrow else (name, each) for name, each in wanted.items())
    results = {name: torch.empty(0, dtype=dtype).numpy() for name, dtype in dtypes.items()}
    node = helper.make_node(
        op,
        ["" if x is None else f"x{i}" for i, x in enumerate(inputs)],
        ["" if dtype is None else f"y{i}" for i, dtype in enumerate(outputs)],
        domain=NATIVE_DOMAIN,
        threads=threads,
        **attributes,
    )
    graph = helper.make_graph([*casts, node], op, _declare(feeds), _declare(results))
    graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.BFLOAT16, None) for name in narrow)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(NATIVE_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)

    run = _RUNNERS.get(library, partial(run_model, onnxruntime))
    values = iter(run(str(library.path), model.SerializeToString(), feeds, threads))
    return [None if dtype is None else torch.from_numpy(next(values)) for dtype in outputs]


def _declare(arrays):
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
    return [helper.make_tensor_value_info(name, element_type, None) for name, element_type in types.items()]
