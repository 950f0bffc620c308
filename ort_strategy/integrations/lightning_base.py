"""What is the same under `lightning.pytorch` and `pytorch_lightning`."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from torch import nn

from ort_strategy.integrations.autoload import TRAINER_PACKAGES


def has_forward(module: nn.Module) -> bool:
    """Whether a LightningModule overrides the placeholder that it inherits."""
    return not type(module).forward.__module__.startswith(tuple(f"{package}.core." for package in TRAINER_PACKAGES))


def _callback_classes() -> list[type]:
    classes = []
    for package in TRAINER_PACKAGES:
        with suppress(ModuleNotFoundError):
            classes.append(import_module(package).Callback)
    if not classes:
        raise ModuleNotFoundError("ort_strategy.callbacks needs Lightning: pip install lightning")
    return classes


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*_callback_classes()):
        """A callback that the `Trainer` and the `LightningCLI` of either package accept."""
