"""The user's side of the files in released/format_1. They name what is here, so none of it may move or be renamed."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn


@torch.library.custom_op("released::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    """It has no symbolic and no gradient, other than those that a file brings."""
    return F.softsign(x)


softsign.register_fake(torch.empty_like)


def softsign_in_onnx(g, x):
    return g.op("Softsign", x)


def softsign_gradient(grad, x):
    return grad / (1 + x.abs()) ** 2


class Halve(torch.autograd.Function):
    """It can be traced, so it runs in Python only as a bridge."""

    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Extended(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(Halve.apply(self.gate(softsign(self.first(x)))))

    def in_plain_torch(self, x):
        return self.last(self.gate(F.softsign(self.first(x))) / 2)


class Regressor(pl.LightningModule):
    def __init__(self, options, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.5)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(1)
        rows = [torch.randn(12, width, generator=generator) for width in (4, 3)]
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), batch_size=4)
