"""Trains by name alone, under each of Lightning's packages."""

import sys

import torch

assert not {"lightning", "pytorch_lightning", "onnxruntime"} & sys.modules.keys()

import lightning  # noqa: E402
import pytorch_lightning  # noqa: E402

assert "onnxruntime" not in sys.modules

batches = torch.utils.data.DataLoader(torch.randn(4, 3), batch_size=2)
models = []
for package in (pytorch_lightning, lightning):

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    models.append(Model())
    package.Trainer(strategy="ort", accelerator="cpu", max_epochs=1).fit(models[-1], batches)

models.append(torch.nn.Linear(3, 1))
lightning.Fabric(strategy="ort", accelerator="cpu").setup(models[-1])(torch.randn(2, 3))

from ort_strategy import report  # noqa: E402

assert all(report(model).ort_calls > 0 for model in models)
