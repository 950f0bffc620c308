"""What capture needs to know of `torch.nn.Module`'s insides."""

from collections.abc import Callable, Iterator, Mapping

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

HookTable = Mapping[int, Callable[..., object]]

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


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
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def owner_of(frame_locals: Mapping[str, object]) -> nn.Module | None:
    """The module that a frame works for."""
    candidates = (frame_locals.get("self"), *frame_locals.values())
    return next((value for value in candidates if isinstance(value, nn.Module)), None)


def hook_tables(root: nn.Module) -> list[HookTable]:
    """The tables of call hooks under `root` that hold a hook."""
    tables = [table for _, module in named_tree(root) for table in own_hook_tables(module)]
    return [table for table in (*tables, *global_hook_tables()) if table]


def own_hook_tables(module: nn.Module) -> list[HookTable]:
    return [getattr(module, name) for name in _HOOK_TABLES]


def has_no_hooks(module: nn.Module) -> bool:
    """Every step asks this of every module, so it has no loop."""
    return not (
        module._forward_pre_hooks
        or module._forward_pre_hooks_with_kwargs
        or module._forward_hooks
        or module._forward_hooks_with_kwargs
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def global_hook_tables() -> list[HookTable]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]


class Outline:
    """Which modules were whose children at one moment. Comparing it is much cheaper than naming them again."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list({id(module): module for _, module in named_tree(root)}.values())
        self._children = self._children_now()

    def is_stale(self) -> bool:
        return self._children != self._children_now()

    def _children_now(self) -> list[int]:
        return [id(child) for module in self.modules for child in module._modules.values()]
