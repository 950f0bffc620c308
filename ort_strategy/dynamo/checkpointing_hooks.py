"""The hooks with which transformers and peft make frozen embeddings require a gradient.

Reentrant checkpointing needs that in eager. Inside one graph it does not, and such a hook would break the graph. One
more is added each time that checkpointing is switched on, which some trainers do in every step.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ort_strategy.torch_compat.modules import HookTable, hook_tables

_FULL_NAME = re.compile(r"(transformers|peft)\..*\.make_inputs_require_grads?")


def needless_hooks(root: nn.Module | None) -> list[Callable[..., Any]]:
    """Those that the graph of a whole call of `root` can do without."""
    if root is None or (torch.is_grad_enabled() and not any(weight.requires_grad for weight in root.parameters())):
        return []
    return [hook for table in hook_tables(root) for hook in table.values() if _is_such(hook)]


def has_no_others(table: HookTable) -> bool:
    return all(map(_is_such, table.values()))


def _is_such(hook: object) -> bool:
    return bool(_FULL_NAME.fullmatch(f"{getattr(hook, '__module__', '')}.{getattr(hook, '__name__', '')}"))
