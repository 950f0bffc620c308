"""Each way in trains on a GPU."""

import lightning.pytorch as pl
import pytest
import torch
from capture_kit import mlp, step
from gpu_kit import distance, needs_gpu
from launching import free_port
from lightning.fabric import Fabric
from lightning_kit import QUIET, Classifier
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from ort_strategy import ORTModule, report

pytestmark = needs_gpu

TOLERANCES = {"32-true": 1e-5, "16-mixed": 4e-3, "bf16-mixed": 3e-2, "bf16-true": 3e-2}


def weights(model):
    return parameters_to_vector(model.parameters()).detach().float().cpu()


def assert_same_change(train, precision):
    """`train(on_ort)` gives the weights before and after."""
    changes = []
    for on_ort in (True, False):
        torch.manual_seed(0)
        calls = report().ort_calls
        before, after = train(on_ort)
        assert (report().ort_calls >= calls + 8) == on_ort
        changes.append(after - before)
    assert distance(*changes) < TOLERANCES[precision]


def loop(model, optimizer, backward):
    before = weights(model)
    for _ in range(4):
        optimizer.zero_grad()
        backward(model(torch.randn(16, 4, device="cuda")).float().square().mean())
        optimizer.step()
    return before, weights(model)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_trainer(precision):
    def train(on_ort):
        model, data = Classifier(), DataLoader(TensorDataset(torch.randn(60, 6), torch.randint(3, (60,))), 16)
        before, settings = weights(model), QUIET | {"accelerator": "gpu", "devices": 1, "precision": precision}
        pl.Trainer(strategy="ort" if on_ort else "auto", max_epochs=2, **settings).fit(model, data, data)
        return before, weights(model)

    assert_same_change(train, precision)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_fabric(precision):
    def train(on_ort):
        fabric = Fabric(accelerator="cuda", devices=1, strategy="ort" if on_ort else "auto", precision=precision)
        model = mlp()
        return loop(*fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1)), fabric.backward)

    assert_same_change(train, precision)


@pytest.mark.parametrize(("precision", "word"), [("32-true", "no"), ("16-mixed", "fp16"), ("bf16-mixed", "bf16")])
def test_accelerate(precision, word):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def train(on_ort):
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.compiler.reset()
        accelerator, model = Accelerator(mixed_precision=word, dynamo_backend="onnxrt" if on_ort else "no"), mlp()
        return loop(*accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1)), accelerator.backward)

    assert_same_change(train, precision)


def test_ddp_reduces_some_gradients_while_backward_goes_on():
    address = f"tcp://127.0.0.1:{free_port()}"
    torch.distributed.init_process_group("nccl", init_method=address, rank=0, world_size=1)
    try:
        eager = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.Tanh()))).cuda()
        x, sessions_at_reduction = torch.randn(8, 2048, device="cuda"), []
        expected = [gradient.clone() for gradient in step(eager, x)[1]]
        model = DistributedDataParallel(ORTModule(eager, {"strict": True}))

        def reduce(group, bucket):
            sessions_at_reduction.append(report().ort_calls)
            return allreduce_hook(group, bucket)

        model.register_comm_hook(None, reduce)
        for _ in range(3):
            sessions_at_reduction.clear()
            torch.testing.assert_close(step(model, x)[1], expected)
        assert sessions_at_reduction[0] < sessions_at_reduction[-1] == report().ort_calls
    finally:
        torch.distributed.destroy_process_group()
