"""Trains with the installed package and one framework, the others hidden, and compares with eager."""

import argparse
import copy
import logging
import sys
import warnings
from pathlib import Path

PACKAGES = {"torch": [], "lightning": ["lightning", "pytorch_lightning"], "accelerate": ["accelerate"]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("framework", choices=PACKAGES)
parser.add_argument("--without-kernels", action="store_true", help="expect an install that had no C++ compiler")
parser.add_argument("--editable", action="store_true", help="expect the source to be the checkout's")
args = parser.parse_args()
sys.modules.update({name: None for other, names in PACKAGES.items() if other != args.framework for name in names})

import torch  # noqa: E402
from torch import nn  # noqa: E402

torch.manual_seed(0)
BATCHES = [(torch.randn(size, 5, 8), torch.randint(8, (size,))) for size in (4, 6, 3)]


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]).mean(1), batch[1])


def loop(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in BATCHES:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def with_torch(model):
    loop(torch.compile(model, backend="ort"))


def with_accelerate(model):
    from accelerate import Accelerator

    loop(Accelerator(cpu=True, dynamo_backend="onnxrt").prepare(model))


def with_lightning(model):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    task = Task()
    task.model = model
    trainer = lightning.Trainer(strategy="ort", accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(BATCHES, batch_size=None))


start = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
trained, eager = copy.deepcopy(start), copy.deepcopy(start)
loop(eager)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    {"torch": with_torch, "lightning": with_lightning, "accelerate": with_accelerate}[args.framework](trained)

import ort_strategy  # noqa: E402
from ort_strategy.errors import ORTWarning  # noqa: E402

first, ours, theirs = (nn.utils.parameters_to_vector(model.parameters()) for model in (start, trained, eager))
error = ((ours - theirs).norm() / (theirs - first).norm()).item()
said = [str(warning.message) for warning in caught if warning.category is ORTWarning]
assert error < 1e-4, error
assert ort_strategy.report().ort_calls >= 2 * len(BATCHES)
assert ["without its native kernels" in message for message in said] == [True] * args.without_kernels, said
assert Path(ort_strategy.__file__).is_relative_to(Path(__file__).parents[2] / "ort_strategy") == args.editable
print(f"{args.framework}: the weights moved as in eager, to {error:.0e}", *said, sep="\n")
