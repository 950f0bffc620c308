"""`Fabric(strategy="ort")` on one device, against `strategy="auto"`."""

import lightning.fabric
import lightning_fabric
import pytest
import torch
import torch.nn.functional as F
from lightning_kit import Classifier, assert_on_ort, assert_same_change, loader, mlp, seeded, weights

from ort_strategy import Options, ORTFabricStrategy


def train(fabric, model):
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step, (x, y) in enumerate(fabric.setup_dataloaders(loader())):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(F.cross_entropy(model(x), y))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    ("package", "strategy", "precision", "tolerance"),
    [
        (lightning.fabric, lambda: "ort", "32-true", 1e-4),
        (lightning_fabric, lambda: ORTFabricStrategy(Options(strict=True)), "bf16-mixed", 3e-2),
    ],
    ids=["by name", "by class"],
)
def test_a_loop_needs_no_launch_and_saves_plain_checkpoints(package, strategy, precision, tolerance, tmp_path):
    eager, model = seeded(mlp), seeded(mlp)
    start = weights(model)
    train(package.Fabric(accelerator="cpu", strategy="auto", precision=precision), eager)
    fabric = package.Fabric(accelerator="cpu", strategy=strategy(), precision=precision)
    fabric.save(tmp_path / "state.ckpt", {"model": train(fabric, model)})

    assert_same_change(start, weights(eager), torch.load(tmp_path / "state.ckpt")["model"], tolerance)
    assert_on_ort(model)


def test_the_step_of_a_lightning_module():
    models = seeded(Classifier), seeded(Classifier)
    for strategy, model in zip(("auto", "ort"), models, strict=True):
        fabric = lightning.fabric.Fabric(accelerator="cpu", strategy=strategy)
        fabric.backward(fabric.setup(model).training_step(next(iter(loader())), 0))
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in models))
    assert_on_ort(models[1])


def test_a_model_from_torch_compile():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            return self.net(x)

    eager, model = seeded(Model), seeded(Model)
    start = weights(model)
    train(lightning.fabric.Fabric(accelerator="cpu"), eager)
    train(lightning.fabric.Fabric(accelerator="cpu", strategy="ort"), torch.compile(model, backend="eager"))
    assert_same_change(start, weights(eager), weights(model))
    assert_on_ort(model)
