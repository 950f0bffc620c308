"""Train a small convolutional classifier on scikit-learn's digits, and export it for inference.

python examples/digits.py
"""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from ort_strategy.callbacks import ONNXExport, ORTReport


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 64),
            nn.GELU(),
            nn.Linear(64, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        self.accuracy(self(images), labels)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="ort")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--output", type=Path, default=Path("runs/digits"), help="folder for the ONNX file")
    args = parser.parse_args()

    L.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, validation = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])

    trainer = L.Trainer(
        strategy=args.strategy,
        devices=1,
        max_epochs=args.epochs,
        callbacks=[ORTReport(), ONNXExport(args.output / "digits.onnx")],
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 64))
    print(f"Validation accuracy: {trainer.callback_metrics['val_accuracy']:.4f}")


if __name__ == "__main__":
    main()
