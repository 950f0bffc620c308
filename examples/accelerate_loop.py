"""Train a small transformer on scikit-learn's digits with Accelerate.

    accelerate launch --config_file examples/accelerate_config.yaml examples/accelerate_loop.py

The loop knows nothing of ONNX Runtime: `dynamo_backend: ONNXRT` in the config is the whole change.
The package is imported only to print its report.
"""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import ort_strategy


class RowTransformer(nn.Module):
    """Reads an 8 x 8 image as a sequence of eight rows."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.position = nn.Parameter(torch.randn(8, width))
        self.encoder = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(images) + self.position).mean(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=12)
    args = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32) / 16
    train, validation = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    model = RowTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, train_loader, validation_loader = accelerator.prepare(
        model, optimizer, DataLoader(train, 64, shuffle=True), DataLoader(validation, 64)
    )

    for _ in range(args.epochs):
        for images, labels in train_loader:
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in validation_loader]
    accelerator.print(f"Validation accuracy: {torch.cat(hits).float().mean():.4f}")
    accelerator.print(ort_strategy.report())


if __name__ == "__main__":
    main()
