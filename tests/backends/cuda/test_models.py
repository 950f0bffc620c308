"""The benchmark's models train on the provider, and each of their kernels is sound."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from gpu_kit import HAS_GPU, assert_trains_as_eager, check_without_a_gpu, gradients
from tiny_language_models import tiny_model
from torch import nn

from ort_strategy import report
from ort_strategy.backends import CudaBackend
from ort_strategy.runtime.session import Session

# The checkout is not on the path, or its source would hide the package that is installed.
with mock.patch.object(sys, "path", [str(Path(__file__).parents[3]), *sys.path]):
    from benchmarks import workloads

DTYPES = [torch.bfloat16, None, torch.float16]
FAMILIES = ["bert", "gpt2", "llama"]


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
    stages = 1 + sum(x.nbytes for x in model.parameters()) // CudaBackend.least_stage_bytes
    assert ran.exports == 1 and ran.ort_calls <= (1 + stages) * len(batches), "one session, and one for each stage"
    assert launches and ran.ort_nodes > 2 * ran.torch_nodes
    check_without_a_gpu(launches)


@pytest.mark.parametrize("family", [pytest.param(x, marks=[] if HAS_GPU else pytest.mark.slow) for x in FAMILIES])
def test_a_layers_gradients_arrive_before_backward_goes_two_layers_further(device, monkeypatch, family):
    monkeypatch.setattr(CudaBackend, "least_stage_bytes", 4000)  # About half a layer.
    model = workloads.TextModel(tiny_model(family, num_hidden_layers=4)).to(device)
    ids, events, run = torch.randint(2, 50, (2, 6), device=device), [], Session.run
    wrapped = assert_trains_as_eager(model, [[ids, ids.clone()]], torch.bfloat16)
    for name, weight in wrapped.named_parameters():
        for layer in re.findall(r"\.(\d)\.", name):
            weight.register_hook(lambda _, layer=layer: events.append(layer))
    monkeypatch.setattr(Session, "run", lambda *args: events.append("|") or run(*args))
    gradients(wrapped, [[ids, ids.clone()]], torch.bfloat16)
    order = "".join(events)
    for later, earlier in ("31", "20"):
        assert "|" in order[order.rindex(later) : order.index(earlier)], order
