"""`Options(capture="step")`: all of `training_step` is captured, and its bookkeeping goes on as usual."""

import pytest
import torch
import torch.nn.functional as F
from lightning_kit import GAN, MATRIX_PRODUCTS, Classifier, StepProfile, fit_both, loader, seeded, trainer
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional import accuracy

from ort_strategy import Options, ORTStrategy
from ort_strategy.callbacks import ORTCallback, ParityCheck
from ort_strategy.errors import ORTWarning

STEP = Options(capture="step")
LOSS_IN_TORCH = {"aten::_log_softmax", "aten::nll_loss_forward"}


class Bookkeeping(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)
        self.history = []

    def forward(self, x):
        return self.net(x)


class LogsAfterTheLoss(Bookkeeping):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.accuracy(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "step": float(self.global_step)})
        self.history.append((self.global_step, batch_idx, self.current_epoch))
        return loss


class LogsBeforeTheLoss(Bookkeeping):
    def training_step(self, batch, batch_idx):
        self.log("step", float(self.global_step))
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("accuracy", accuracy(logits, batch[1], "multiclass", num_classes=3))
        self.log("so_far", self.accuracy.compute() * batch_idx)
        return {"loss": F.cross_entropy(logits, batch[1])}


class KeepsItsLosses(Bookkeeping):
    def shared_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.history.append(loss.detach())
        self.log("loss", loss)
        return loss

    def training_step(self, batch, batch_idx):
        return self.shared_step(batch)


class WarmsUp(Bookkeeping):
    def training_step(self, batch, batch_idx):
        weight = min(1.0, self.global_step / 10)
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1]) + weight * logits.square().mean()
        self.log("weight", weight)
        return loss / (1 + self.current_epoch)


@pytest.mark.parametrize("build", [LogsAfterTheLoss, LogsBeforeTheLoss, WarmsUp])
def test_the_loss_is_on_ort_and_bookkeeping_causes_no_exports(build):
    profile = StepProfile()
    eager, model = fit_both(build, loader(48), strategy=ORTStrategy(STEP), callbacks=lambda: [profile], max_epochs=2)
    torch.testing.assert_close(model.trainer.callback_metrics, eager.trainer.callback_metrics)
    torch.testing.assert_close(model.history, eager.history)
    assert not profile.operators & (MATRIX_PRODUCTS | LOSS_IN_TORCH)
    assert len(set(profile.exports[24:])) == 1, profile.exports[24:]


def test_a_list_that_grows_before_the_first_break_leaves_the_modules_on_ort():
    eager, model, profile = seeded(KeepsItsLosses), seeded(KeepsItsLosses), StepProfile()
    trainer("auto").fit(eager, loader(24))
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(ORTWarning, match="self.history changed"):
        trainer(ORTStrategy(STEP), callbacks=profile).fit(model, loader(24))
    torch.testing.assert_close(model.history, eager.history)
    assert profile.operators >= LOSS_IN_TORCH and not profile.operators & MATRIX_PRODUCTS


def test_by_default_a_loss_in_the_step_stays_in_torch():
    profile = StepProfile()
    trainer("ort", callbacks=profile).fit(Classifier(), loader())
    assert profile.operators >= LOSS_IN_TORCH


def test_manual_optimization():
    profile = StepProfile()
    fit_both(GAN, loader(48), strategy=ORTStrategy(STEP), callbacks=lambda: [profile])
    assert not profile.operators & {*MATRIX_PRODUCTS, "aten::softplus"}
    assert len(set(profile.exports[12:])) == 1, profile.exports[12:]


def test_through_the_callback_with_a_parity_check():
    profile, check, model = StepProfile(), ParityCheck(every_n_steps=2), seeded(LogsAfterTheLoss)
    trainer("auto", callbacks=[ORTCallback(STEP), check, profile]).fit(model, loader())
    assert len(check.errors) == 2 and len(model.history) == 4
    assert not profile.operators & (MATRIX_PRODUCTS | LOSS_IN_TORCH)
    assert "training_step" not in vars(model)
