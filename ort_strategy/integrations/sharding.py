"""Recognising models whose parameters are spread over ranks."""

import sys
from typing import Any

from torch import nn


def sharded_parameters(root: nn.Module) -> dict[str, Any]:
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is None:
        return {}
    return {name: weight for name, weight in root.named_parameters() if isinstance(weight, tensors.DTensor)}


def tensor_parallel_parameters(root: nn.Module) -> list[str]:
    """The names of those that `fully_shard` does not gather into plain tensors before they are used."""
    gathered = {weight for module in root.modules() if is_fully_sharded(module) for weight in module.parameters()}
    return [
        name
        for name, weight in sharded_parameters(root).items()
        if weight not in gathered or sum(not placement.is_replicate() for placement in weight.placements) > 1
    ]


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)
