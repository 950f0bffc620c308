"""Runs a function on ONNX Runtime and in eager, and tells which operators the sessions held."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import pytest
import torch

from ort_strategy import Options, ORTModule, report
from ort_strategy.runtime.native import kernel_library

needs_kernels = pytest.mark.skipif(kernel_library() is None, reason="the native kernels are not built")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def results_and_gradients(module, inputs, used=1):
    """The first `used` results get a gradient, which is the same on every call."""
    torch.manual_seed(0)
    results = module(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [x for x in (*inputs, *module.parameters()) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not results[0].requires_grad:
        return results
    incoming = [torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y) for y in results[:used]]
    return [*results, *torch.autograd.grad(results[:used], leaves, incoming, allow_unused=True)]


def run_on_ort(function, *inputs, used=1, **options):
    """What `results_and_gradients` gives, and the count of each ONNX operator in forward and in backward."""
    with tempfile.TemporaryDirectory() as folder:
        module = ORTModule(Calls(function), Options(strict=True, save_onnx=Path(folder), **options))
        actual = results_and_gradients(module, inputs, used)
        assert report(module).ort_calls > 0
        files = [Path(folder).glob(f"*_{part}*.onnx") for part in ("forward", "backward")]
        return actual, *(
            Counter(node.op_type for file in part for node in onnx.load(file).graph.node) for part in files
        )


def running_on_ort(function, *inputs):
    """`function` as a module that has run these inputs on ONNX Runtime, so that an error for others is a session's."""
    module = ORTModule(Calls(function), Options(strict=True))
    module(*inputs)
    assert report(module).ort_calls > 0
    return module


def matches_eager(function, *inputs, used=1, tolerance=2e-5, **options):
    """Asserts that it does, and gives the two counts of `run_on_ort`."""
    actual, *counts = run_on_ort(function, *inputs, used=used, **options)
    expected = results_and_gradients(Calls(function), inputs, used)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert actual[0].stride() == expected[0].stride()
    return counts
