"""What Lightning and torchmetrics do beside a model's work. It stays in Python."""

import sys
from operator import attrgetter
from types import FunctionType

from torch import nn

from ort_strategy.dynamo.skip_rules import count_as_bookkeeping
from ort_strategy.integrations.autoload import FABRIC_PACKAGES, TRAINER_PACKAGES

LIGHTNING_MODULES = tuple(f"{package}." for package in (*TRAINER_PACKAGES, *FABRIC_PACKAGES))
_BOOKKEEPING = {
    "LightningModule": (
        *("log", "log_dict", "print", "all_gather", "optimizers", "lr_schedulers"),
        *("manual_backward", "clip_gradients", "toggle_optimizer", "untoggle_optimizer"),
    ),
    "core.optimizer.LightningOptimizer": ("step",),
}


def is_redirected(module: nn.Module) -> bool:
    """To get a step past DDP's hooks, Lightning calls the model with the step in the place of `forward`."""
    forward = vars(module).get("forward")
    return isinstance(forward, FunctionType) and forward.__module__.startswith(LIGHTNING_MODULES)


def is_metric(module: nn.Module) -> bool:
    """A metric branches on values and counts its calls, so it would be exported again and again, for no gain."""
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(module, torchmetrics.Metric | torchmetrics.MetricCollection)


def keep_bookkeeping_in_python() -> None:
    """Let captured code log. Tracing `self.log` would tie a graph to the state of the whole Trainer."""
    for package in filter(None, map(sys.modules.get, TRAINER_PACKAGES)):
        for owner, methods in _BOOKKEEPING.items():
            for method in methods:
                count_as_bookkeeping(getattr(attrgetter(owner)(package), method))
