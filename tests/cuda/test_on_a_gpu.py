"""Training on the CUDA provider. No machine has run these yet."""

import pytest
import torch
from capture_kit import Net, Pair, products_in_torch, step
from torch import nn

from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.runtime.providers import CUDA

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.skipif(CUDA not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"),
]


def warmed_up(model, x):
    """A pair that is past its first call, whose comparison with torch would hide a fault."""
    pair = Pair(model.to(x.device), strict=True)
    pair.check(x)
    return pair


@pytest.mark.parametrize("index", [0, 1])
def test_each_gpu_trains_without_becoming_the_current_one(index):
    if index >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    x = torch.randn(5, 4, device=f"cuda:{index}")
    pair = warmed_up(Net(), x)
    pair.check(torch.randn(9, 4, device=x.device))
    assert products_in_torch(lambda: step(pair.ort, x)) == 0
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_transformer_layer_under_autocast(dtype):
    pair = Pair(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True).cuda())
    x = torch.randn(8, 16, 64, device="cuda")
    for _ in range(2):
        with torch.autocast("cuda", dtype):
            torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x), rtol=0.02, atol=0.02)
    assert pair.report.ort_calls
    assert not [fallback for fallback in pair.report.fallbacks if "first call" in fallback.reason]


def test_nothing_is_copied_to_the_host():
    x = torch.randn(512, 4, device="cuda")
    pair = warmed_up(Net(), x)
    with torch.profiler.profile() as profile:
        step(pair.ort, x)
        torch.cuda.synchronize()
    assert not [event.name for event in profile.events() if "Memcpy DtoH" in event.name]


def test_results_live_in_torchs_memory():
    x = torch.randn(1024, 4, device="cuda")
    pair = warmed_up(nn.Linear(4, 1024), x)
    before = torch.cuda.memory_allocated()
    y = pair.ort(x)
    assert torch.cuda.memory_allocated() - before >= y.nbytes
    del y
    assert torch.cuda.memory_allocated() == before


def test_a_run_waits_for_a_busy_side_stream():
    x = torch.randn(5, 4, device="cuda")
    pair = warmed_up(Net(), x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**9)
        pair.check(late.copy_(x))


def test_running_out_of_memory_raises_torchs_error_and_training_goes_on():
    x = torch.randn(5, 4, device="cuda")
    pair = warmed_up(nn.Linear(4, 2**20), x)
    with pytest.raises(torch.OutOfMemoryError):
        pair.ort(torch.randn(2**20, 4, device="cuda"))
    pair.check(x)
