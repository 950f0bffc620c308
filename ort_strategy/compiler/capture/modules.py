"""What capture needs to know of `torch.nn.Module`'s insides."""

import sys
from collections.abc import Iterator

from torch import nn


def named_tree(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but with wrappers that hide themselves, and with every name of a shared module."""
    pending: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", root, ())]
    while pending:
        name, module, ancestors = pending.pop()
        if id(module) in ancestors:
            continue
        yield name, module
        prefix, ancestors = name and f"{name}.", (*ancestors, id(module))
        for key, child in reversed(module._modules.items()):
            if child is not None:
                pending.append((name if key == "_orig_mod" else prefix + key, child, ancestors))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, if `module` is what that returned."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    while eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module
