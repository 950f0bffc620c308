"""Small LightningModules, and the comparison of a run on ONNX Runtime with the same run in eager."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ort_strategy

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
MATRIX_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm"}


def mlp(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 10), nn.Tanh(), nn.Linear(10, outputs))


class ClassifierSteps:
    """The body of a LightningModule with no `forward`, for either package."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def logits(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.logits(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self.logits(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self.logits(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Classifier(ClassifierSteps, pl.LightningModule):
    pass


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(2, 6), mlp(6, 1)

    def training_step(self, batch):
        real, noise = batch[0], torch.randn(len(batch[0]), 2)
        losses = (
            lambda: F.softplus(-self.critic(self.generator(noise))).mean(),
            lambda: (F.softplus(-self.critic(real)) + F.softplus(self.critic(self.generator(noise)))).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.generator, self.critic)]


def dataset(rows=16):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(rows, 6, generator=generator), torch.randint(3, (rows,), generator=generator))


def loader(rows=16, batch_size=4):
    return DataLoader(dataset(rows), batch_size)


def trainer(strategy, package=pl, **arguments):
    return package.Trainer(strategy=strategy, **{**QUIET, "max_epochs": 1, **arguments})


def seeded(build):
    torch.manual_seed(0)
    return build()


def weights(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


def assert_same_change(start, expected, actual, tolerance=1e-4):
    """Training moved each weight and buffer as eager did, relative to the size of the largest change."""
    assert actual.keys() == expected.keys()
    changes = {name: expected[name].double() - start[name].double() for name in expected}
    largest = max(change.norm() for name, change in changes.items() if expected[name].is_floating_point())
    assert largest > 0, "eager trained nothing"
    for name, change in changes.items():
        assert actual[name].dtype == expected[name].dtype
        error = (actual[name].double() - expected[name].double()).norm()
        assert error <= tolerance * max(change.norm(), largest / 100), f"{name}: {error} against {change.norm()}"


def assert_on_ort(module):
    report = ort_strategy.report(module)
    assert report.ort_calls > 0 and report.ort_nodes > 0, report
    assert not report.limits_reached and all(fallback.deliberate for fallback in report.fallbacks), report
    return report


def fit_both(build, data=None, validation=None, *, strategy="ort", callbacks=list, tolerance=1e-4, **arguments):
    """Fit a model in eager and on ORT, check that they agree and that ORT ran, and return both."""
    models = []
    for name in ("auto", strategy):
        model = seeded(build)
        start = weights(model)
        trainer(name, callbacks=callbacks(), **arguments).fit(model, data or loader(), validation)
        models.append(model)
    assert_same_change(start, *map(weights, models), tolerance)
    assert_on_ort(models[1])
    return models


class StepProfile(pl.Callback):
    """Records which torch operators the last training step ran, and the exports so far after each step."""

    def __init__(self):
        self.operators = set()
        self.exports = []

    def on_train_batch_start(self, trainer, *_):
        self.profile = torch.profiler.profile() if trainer.is_last_batch else None
        if self.profile:
            self.profile.start()

    def on_train_batch_end(self, trainer, module, *_):
        if self.profile:
            self.profile.stop()
            self.operators = {event.name for event in self.profile.events()}
        self.exports.append(ort_strategy.report(module).exports)
