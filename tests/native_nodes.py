"""Runs one native node in an ONNX Runtime session, on torch tensors."""

import os

import pytest
import torch
from onnx import helper

import ort_strategy
from ort_strategy.ir import NATIVE_DOMAIN
from ort_strategy.runtime.native import usable_libraries
from ort_strategy.runtime.ort import onnxruntime

# .ci/sanitize names a folder whose lib/ is to be found before the installed one.
if folder := os.environ.get("KERNELS_UNDER_TEST"):
    ort_strategy.__path__ = [folder, *ort_strategy.__path__]
    assert usable_libraries()[0].path.is_relative_to(folder)

# Gives a test the argument `library`, once for each instruction set. With none built, the test is skipped.
each_library = pytest.mark.parametrize("library", usable_libraries(), ids=lambda library: library.isa)


def strided(view):
    """The two inputs, buffer and layout, that stand for a view."""
    if view is None:
        return None, None
    buffer = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage())
    return buffer, torch.tensor([view.storage_offset(), *view.shape, *view.stride()])


def run_node(library, op, inputs, outputs=(torch.float32,), threads=2, **attributes):
    """The results of `op`, given its inputs and the dtypes of its outputs. None leaves either out."""
    feeds = {f"x{i}": x.detach().contiguous().numpy() for i, x in enumerate(inputs) if x is not None}
    results = {f"y{i}": torch.empty(0, dtype=dtype).numpy() for i, dtype in enumerate(outputs) if dtype is not None}
    node = helper.make_node(
        op,
        ["" if x is None else f"x{i}" for i, x in enumerate(inputs)],
        ["" if dtype is None else f"y{i}" for i, dtype in enumerate(outputs)],
        domain=NATIVE_DOMAIN,
        threads=threads,
        **attributes,
    )
    graph = helper.make_graph([node], op, _declare(feeds), _declare(results))
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(NATIVE_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # An arena would hide an overrun from the sanitizer.
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(library.path))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    values = iter(session.run(None, feeds))
    return [None if dtype is None else torch.from_numpy(next(values)) for dtype in outputs]


def _declare(arrays):
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
    return [helper.make_tensor_value_info(name, element_type, None) for name, element_type in types.items()]
