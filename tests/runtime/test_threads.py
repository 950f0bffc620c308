"""Whose threads a session works on."""

import os
import sys

import pytest
import torch
from capture_kit import Pair, step
from kernel_use import needs_kernels
from torch import nn

from ort_strategy.runtime.native import kernel_library

pytestmark = [needs_kernels, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture(autouse=True)
def _three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.ones(1_000_000).sin()  # Starts torch's team.
    yield
    torch.set_num_threads(threads)


def threads_started_by(pair, x):
    step(pair.eager, x)
    before = set(os.listdir("/proc/self/task"))
    pair.check(x)
    return len(set(os.listdir("/proc/self/task")) - before)


def test_native_kernels_start_no_thread_of_their_own():
    if kernel_library().isa == "portable":
        pytest.skip("its products are ONNX Runtime's")
    assert threads_started_by(Pair(nn.Sequential(nn.Linear(200, 200), nn.GELU())), torch.randn(300, 200)) == 0


def test_stock_products_have_a_pool_in_each_session():
    assert threads_started_by(Pair(nn.Linear(200, 200).double()), torch.randn(300, 200).double()) == 2 * 2


def test_an_error_on_a_worker_reaches_the_caller():
    pair, logits = Pair(nn.CrossEntropyLoss()), torch.randn(600, 300)
    pair.check(logits, torch.zeros(600, dtype=torch.int64))
    with pytest.raises(IndexError, match="out of bounds"):
        pair.ort(logits, torch.full([600], 300))
    pair.check(logits, torch.ones(600, dtype=torch.int64))
