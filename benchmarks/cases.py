"""The workloads, at their own sizes and at others."""

from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import workloads
from benchmarks.full_size import FULL_SIZE
from benchmarks.others import OTHERS


@dataclass(frozen=True)
class Case:
    """A workload, with at most a few of its sizes changed."""

    workload: str
    batch_factor: int = 1
    length: int | None = None
    vocabulary: int | None = None
    layers: int | None = None

    def __str__(self) -> str:
        changes = {
            f"batch x{self.batch_factor}": self.batch_factor > 1,
            f"length {self.length}": self.length,
            f"vocabulary {self.vocabulary}": self.vocabulary,
            f"{self.layers} layers": self.layers,
        }
        return ", ".join([f"`{self.workload}`", *(text for text, applies in changes.items() if applies)])

    def build(self) -> workloads.Workload:
        sizes: dict[str, Any] = {"VOCAB": self.vocabulary or workloads.VOCAB}
        if self.length:
            sizes["_tokens"] = partial(workloads._tokens, length=self.length)
        with mock.patch.multiple(workloads, WORKLOADS=workloads.WORKLOADS | OTHERS | FULL_SIZE, **sizes):
            model, batches = workloads.build(self.workload)
        if self.layers:
            net: Any = model.net
            net.config.num_hidden_layers = self.layers
            model.net = type(net)(net.config)
        return model, [tuple(torch.cat([tensor] * self.batch_factor) for tensor in batch) for batch in batches]


def switch_dropout_off(model: torch.nn.Module) -> None:
    """Two sides that are compared would draw different masks."""
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
