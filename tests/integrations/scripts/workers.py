"""Compares a strategy that starts its own workers with eager DDP: `workers.py spawn|notebook`."""

import sys

import lightning.pytorch as pl
import torch
from lightning_kit import Classifier, assert_on_ort, assert_same_change, loader, seeded, trainer, weights
from torch import nn

from ort_strategy import register_autograd_bridge, register_gradient, register_symbolic


@torch.library.custom_op("workers::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x


negate.register_fake(torch.empty_like)
negate.register_autograd(lambda ctx, grad: negate(grad))


def negate_in_onnx(g, x):
    return g.op("Neg", x)


def negate_gradient(grad, x):
    return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Extended(nn.Linear):
    def forward(self, x):
        return Doubled.apply(negate(super().forward(x)))


def build():
    model = Classifier()
    model.net = Extended(6, 3)
    return model


class OnORT(pl.Callback):
    def on_train_end(self, trainer, module):
        report = assert_on_ort(module)
        assert not report.fallbacks and any("bridge" in remark.reason for remark in report.graph_breaks), report
        print(f"rank {trainer.global_rank} ran on ORT\n", end="", flush=True)


if __name__ == "__main__":
    # A spawned worker does not run these lines.
    register_symbolic(negate)(negate_in_onnx)
    register_gradient(negate)(negate_gradient)
    register_autograd_bridge(Doubled)

    eager, model = seeded(build), seeded(build)
    start = weights(model)
    trainer(f"ddp_{sys.argv[1]}", devices=2).fit(eager, loader(32))
    trainer("ort").predict(model, loader())  # As in a notebook, the parent already holds sessions.
    trainer(f"ort_{sys.argv[1]}", devices=2, callbacks=OnORT()).fit(model, loader(32))
    assert_same_change(start, weights(eager), weights(model))
