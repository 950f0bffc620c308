"""The real CUDA extension, connected to a stand-in for torch's CUDA library."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ort_strategy import UnsupportedError
from ort_strategy.backends.onnx import cuda_provider
from ort_strategy.backends.onnx.interop import Interop
from ort_strategy.runtime.native import installed_library
from ort_strategy.runtime.ort import onnxruntime

EXTENSION = installed_library("cuda_interop")
pytestmark = pytest.mark.skipif(not (EXTENSION and shutil.which("c++")), reason="needs Linux and a C++ compiler")


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.stand_in_take_calls.restype = ctypes.c_char_p
        self.interop = Interop(EXTENSION, str(path))
        # Called as ONNX Runtime calls them: by the addresses in the provider options.
        addresses = {name: int(text) for name, text in self.interop.allocator_options.items()}
        self.allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(addresses["gpu_external_alloc"])
        self.release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(addresses["gpu_external_free"])
        self.fail("")
        self.library.stand_in_set_stream(0, 0)
        self.library.stand_in_set_stream(1, 7)
        self.calls()

    def calls(self):
        return self.library.stand_in_take_calls().decode().splitlines()

    def fail(self, name, by_throwing=False):
        self.library.stand_in_fail(name.encode(), by_throwing)


@pytest.fixture(scope="module")
def stand_in_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "stand_in.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("stand_in.cpp")], check=True)
    return path


@pytest.fixture
def cuda(stand_in_path):
    return StandIn(stand_in_path)


def test_blocks_come_from_torch_and_go_back(cuda):
    block = cuda.allocate(4096)
    ctypes.memset(block, 1, 4096)
    cuda.release(block)
    cuda.release(None)
    assert cuda.calls() == ["alloc 4096", "delete"]


@pytest.mark.parametrize("by_throwing", [False, True])
def test_running_out_of_memory_raises_torchs_error(cuda, by_throwing):
    cuda.fail("alloc", by_throwing)
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.* 5120\.00 MiB on GPU 1"),
        cuda.interop.in_turn(1, on_default_stream=True),
    ):
        assert cuda.allocate(5 * 2**30) is None
        raise RuntimeError("p != nullptr was false")
    with pytest.raises(RuntimeError, match="another fault"), cuda.interop.in_turn(1, on_default_stream=True):
        raise RuntimeError("another fault")


def test_no_exception_leaves_a_release(cuda):
    cuda.fail("delete", by_throwing=True)
    cuda.release(cuda.allocate(8))
    assert cuda.calls() == ["alloc 8", "delete"]


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_follows_the_current_stream_and_precedes_it(cuda, fails):
    with contextlib.suppress(ZeroDivisionError), cuda.interop.in_turn(1, on_default_stream=True):
        before = cuda.calls()
        if fails:
            raise ZeroDivisionError
    assert before == ["create 1 2", "record 1 on 7", "wait 1 on 0", "destroy 1"]
    assert cuda.calls() == ["create 1 2", "record 1 on 0", "wait 1 on 7", "destroy 1"]


def test_the_default_stream_needs_no_events(cuda):
    with cuda.interop.in_turn(0, on_default_stream=True):
        pass
    assert cuda.calls() == []


def test_a_provider_with_its_own_stream_makes_the_host_wait(cuda):
    with cuda.interop.in_turn(1, on_default_stream=False):
        assert cuda.calls() == ["synchronize 7"]
    assert cuda.calls() == []


@pytest.mark.parametrize(("by_throwing", "message"), [(False, "illegal memory access"), (True, "record threw")])
def test_a_failure_of_cuda_is_raised_and_leaks_no_event(cuda, by_throwing, message):
    cuda.fail("record", by_throwing)
    with pytest.raises(RuntimeError, match=f"CUDA error: .*{message}"), cuda.interop.in_turn(1, True):
        pytest.fail("the run started")
    assert cuda.calls() == ["create 1 2", "record 1 on 7", "destroy 1"]


def test_a_device_that_torch_lacks(cuda):
    with pytest.raises(RuntimeError, match="no stream on this device"), cuda.interop.in_turn(2, True):
        pytest.fail("the run started")


@pytest.mark.parametrize(("library", "why"), [("libabsent.so", "is not loaded"), ("libc.so.6", "lacks aoti_torch")])
def test_a_torch_without_the_symbols_is_refused(library, why):
    with pytest.raises(UnsupportedError, match=f"cannot share its CUDA memory: {library} {why}"):
        Interop(EXTENSION, library)


@pytest.mark.parametrize("tf32", [False, True])
def test_the_provider_works_on_its_own_device(cuda, monkeypatch, tf32):
    current = [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(cuda_provider, "_interop", lambda: cuda.interop)
    monkeypatch.setattr(torch.cuda, "device", device)
    provider = cuda_provider.CudaProvider(1, tf32, deterministic=False)
    assert (provider.options["device_id"], provider.memory().device_id()) == ("1", 1)
    assert provider.options["use_tf32"] == ("1" if tf32 else "0")
    session = SimpleNamespace(run_with_ortvaluevector=lambda: (current[-1], cuda.calls()[1]))
    assert provider.runner(session, onnxruntime.RunOptions())() == (1, "record 1 on 7")
    assert current == [0]
