"""Names and options, against the CUDA builds of torch and ONNX Runtime. None of this needs a GPU."""

import subprocess
from pathlib import Path

import pytest
import torch
from launching import run_python

from ort_strategy.backends.onnx.interop import Interop
from ort_strategy.runtime.native import installed_library
from ort_strategy.runtime.ort import onnxruntime

EXTENSION = installed_library("cuda_interop")
PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
pytestmark = pytest.mark.skipif(not (EXTENSION and torch.version.cuda), reason="needs Linux and a CUDA build of torch")

START_PROVIDER = """
import ctypes
from ort_strategy.backends.onnx.cuda_provider import CUDA, CudaProvider
from ort_strategy.runtime.ort import bindings, onnxruntime
from ort_strategy.runtime.providers import trial_model

ctypes.CDLL("./libcuda.so.1")
options = CudaProvider(0, tf32=False, deterministic=False).options
del options["device_id"]  # Reading this one asks the driver.
for extra in ({}, {"misspelt": "1"}):
    session = bindings.InferenceSession(onnxruntime.SessionOptions(), trial_model(), False, False)
    try:
        session.initialize_session([CUDA], [options | extra], set())
    except Exception as error:
        print("refused:", *str(error).split())
"""


def test_torch_exports_every_symbol():
    assert all(int(address) for address in Interop(EXTENSION).allocator_options.values())


@pytest.mark.skipif(not PROVIDER.exists(), reason="needs onnxruntime-gpu")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver would answer in place of the stand-in")
def test_the_provider_accepts_the_options(tmp_path):
    """Behind a driver that finds no device, it reads its options and stops at its first call of CUDA."""
    needed = subprocess.check_output(["nm", "-D", "--undefined-only", "--just-symbols", PROVIDER], text=True).split()
    driver = "".join(f"int {name}() {{ return 100; }}" for name in needed if name[:2] == "cu" and name[2].isupper())
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=driver, text=True, check=True)

    ours, misspelt = (line for line in run_python("-c", START_PROVIDER, cwd=tmp_path).split("\n") if "refused:" in line)
    assert "cudaSetDevice" in ours
    assert 'Unknown provider option: "misspelt"' in misspelt
