"""The extension against torch's real allocator and streams. None of this needs onnxruntime-gpu."""

import ctypes

import pytest
import torch

from ort_strategy.backends.onnx.interop import Interop
from ort_strategy.runtime.native import installed_library

EXTENSION = installed_library("cuda_interop")
pytestmark = pytest.mark.skipif(not (EXTENSION and torch.cuda.is_available()), reason="needs Linux and a CUDA GPU")

BUSY_CYCLES = 10**9


@pytest.fixture
def interop():
    torch.cuda.init()
    return Interop(EXTENSION)


def allocate(interop, size):
    address = int(interop.allocator_options["gpu_external_alloc"])
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(address)(size)


def release(interop, block):
    address = int(interop.allocator_options["gpu_external_free"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(block)


def two_rows_of_zeros():
    # `fill_` is loaded now, as loading a kernel can make the host wait.
    rows = torch.empty(2, 4, device="cuda").fill_(0)
    torch.cuda.synchronize()
    return rows


def test_a_block_is_counted_by_torch_until_it_is_released(interop):
    before = torch.cuda.memory_allocated()
    block = allocate(interop, 2**16)
    assert torch.cuda.memory_allocated() == before + 2**16
    release(interop, block)
    assert torch.cuda.memory_allocated() == before


def test_a_refused_block_becomes_torchs_error(interop):
    with pytest.raises(torch.OutOfMemoryError, match=r"1048576\.00 MiB"), interop.in_turn(0, on_default_stream=True):
        assert allocate(interop, 2**40) is None
        raise RuntimeError("what ONNX Runtime makes of a null pointer")
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_a_run_comes_after_a_busy_side_stream(interop, on_default_stream):
    x, seen = two_rows_of_zeros()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(1)
        with interop.in_turn(0, on_default_stream), torch.cuda.stream(torch.cuda.default_stream()):
            host_waited = side.query()
            seen.copy_(x)
    assert seen.tolist() == [1] * 4
    assert host_waited != on_default_stream


def test_a_side_stream_comes_after_a_busy_run(interop):
    x, seen = two_rows_of_zeros()
    with torch.cuda.stream(torch.cuda.Stream()):
        with interop.in_turn(0, on_default_stream=True), torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            x.fill_(1)
        assert seen.copy_(x).tolist() == [1] * 4
