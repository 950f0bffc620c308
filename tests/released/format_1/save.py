"""Made the files beside it, at commit e4ffde8: `PYTHONPATH=tests python tests/released/format_1/save.py`.

They stand for files that users hold, so never save them again. A later format gets a folder of its own.
"""

import os
from pathlib import Path

import lightning.pytorch as pl
import released_kit as kit
import torch
from torch import nn

import ort_strategy


def save_plain_module():
    """A class takes its public name only once it is asked for. So this comes first, and names where they live."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    torch.save(ort_strategy.ORTModule(model), "plain_module.pt")


def save_checkpoint():
    options = ort_strategy.Options(
        skip_check=ort_strategy.SkipCheck.EXECUTION_AGENT, strict=True, capture="step", memory_budget=0.25
    )
    trainer = pl.Trainer(
        strategy=ort_strategy.ORTStrategy(options),
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,  # Its state would hold this folder's full path.
    )
    trainer.fit(kit.Regressor(options, lr=0.1))
    trainer.save_checkpoint("lightning.ckpt")


def save_module():
    ort_strategy.register_symbolic(kit.softsign)(kit.softsign_in_onnx)
    ort_strategy.register_gradient(kit.softsign)(kit.softsign_gradient)
    ort_strategy.register_autograd_bridge(kit.Halve)
    options = ort_strategy.Options(
        skip_check=ort_strategy.SkipCheck.DEVICE | ort_strategy.SkipCheck.BUILD_GRADIENT,
        strict=True,
        capture="step",
        exclude=("gate",),
        torch_rng=True,
        memory_budget=0.5,
        save_onnx=Path("graphs"),
        cache_dir=Path("cache"),
    )
    debug = ort_strategy.DebugOptions(ort_strategy.LogLevel.INFO, save_onnx=True, onnx_prefix="saved")
    torch.save(ort_strategy.ORTModule(kit.Extended(), options, debug_options=debug), "module.pt")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    torch.manual_seed(0)
    save_plain_module()
    save_checkpoint()
    save_module()
