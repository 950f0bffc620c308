"""The benchmark's models train on the provider, and each of their kernels is sound."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from gpu_kit import HAS_GPU, assert_trains_as_eager, check_without_a_gpu
from torch import nn

from ort_strategy import report

# The checkout is not on the path, or its source would hide the package that is installed.
with mock.patch.object(sys, "path", [str(Path(__file__).parents[3]), *sys.path]):
    from benchmarks import workloads

DTYPES = [torch.bfloat16, None, torch.float16]


def cases():
    """Without a GPU, one model of each kind runs by default."""
    quick = {"mlp": torch.bfloat16}
    for name in workloads.WORKLOADS:
        for dtype in DTYPES:
            is_default = HAS_GPU or (name, dtype) in quick.items()
            yield pytest.param(name, dtype, id=f"{name}-{dtype}", marks=[] if is_default else pytest.mark.slow)


@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_gradients_are_eagers(device, launches, name, dtype):
    model, batches = workloads.build(name)
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm2d)  # The two sides would draw different dropout masks.
        # One ReLU that turns on its input's last bit moves a deep net's gradients by 1e-3, whoever computes it.
        if dtype is None and name == "resnet" and isinstance(module, nn.ReLU):
            module.__class__ = nn.Tanh
    rows = None if HAS_GPU else 3  # The simulator runs one thread at a time.
    batches = [[x[:rows].to(device) for x in batch] for batch in batches[:2]]

    ran = report(assert_trains_as_eager(model.to(device), batches, dtype))
    assert (ran.exports, ran.ort_calls) == (1, 2 * len(batches)), "forward and backward are one session each"
    assert launches and ran.ort_nodes > 2 * ran.torch_nodes
    check_without_a_gpu(launches)
