"""Has a stock optimizer use torch's fused kernel, which `fused=None` never picks.

The choice is made for one update at a time, and then taken back. So whatever reads the optimizer, from a scheduler to a
gradient scaler or a checkpoint, finds it as its user made it.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.utils.hooks import RemovableHandle

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
Group = dict[str, Any]

_STOCK = (Adam, AdamW, SGD)
# In half precision, the fused kernels round less often than the others.
_DTYPES = (torch.float32, torch.float64)

_fusions: "weakref.WeakKeyDictionary[Optimizer, Fusion]" = weakref.WeakKeyDictionary()


def fuse_optimizer(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Have an `Adam`, `AdamW` or `SGD` update its parameters with one fused kernel, as the strategies do.

    Its `state_dict` stays that of a plain optimizer. A group with `fused` or `foreach` set keeps that choice.

    Returns:
        The same optimizer.
    """
    inner = optimizer
    while isinstance(getattr(inner, "optimizer", None), Optimizer):  # Frameworks wrap it.
        inner = inner.optimizer  # type: ignore[attr-defined]
    if type(inner) not in _STOCK:
        raise TypeError(f"fuse_optimizer takes torch's own Adam, AdamW or SGD, not a {type(inner).__name__}.")
    fuse_if_stock(inner)
    return optimizer


def fuse_if_stock(optimizer: Optimizer) -> Callable[[], None]:
    """Gives the function that undoes it."""
    if type(optimizer) not in _STOCK or optimizer in _fusions:
        return lambda: None
    _fusions[optimizer] = Fusion(optimizer)
    return lambda: _fusions.pop(optimizer).remove()


class Fusion:
    """The hooks on one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._fused: list[Group] = []
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_pre_hook(self._take_back),  # The last step may have raised.
            optimizer.register_state_dict_post_hook(_count_steps_on_the_cpu),
        ]
        _table_of(self._hooks[1]).move_to_end(self._hooks[1].id, last=False)

    def remove(self) -> None:
        self._take_back()
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """No other hook may see the choice, or the closure that waits for the user's to make the gradients."""
        self._take_back()
        if next(reversed(_table_of(self._hooks[0]))) != self._hooks[0].id:
            return None
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            return self._choose(optimizer)

        def then_choose() -> Any:
            loss = closure()
            self._choose(optimizer)
            return loss

        return (args[0], then_choose, *args[2:]), {name: x for name, x in kwargs.items() if name != "closure"}

    def _after_step(self, *_: Any) -> None:
        self._take_back()
        _table_of(self._hooks[0]).move_to_end(self._hooks[0].id)  # Not while torch goes through it.

    def _choose(self, optimizer: Optimizer) -> None:
        self._fused = [group for group in optimizer.param_groups if _can_fuse(optimizer, group)]
        for group in self._fused:
            group["fused"] = True
            for weight in _updated(group):
                if not weight.is_cpu and "step" in (state := optimizer.state.get(weight, {})):
                    state["step"] = state["step"].to(weight.device)
            # The fused kernels do not tell autograd that a saved weight has changed.
            torch.autograd.graph.increment_version(_updated(group))

    def _take_back(self, *_: Any) -> None:
        while self._fused:
            self._fused.pop()["fused"] = None


def _table_of(hook: RemovableHandle) -> Any:
    return hook.hooks_dict_ref()


def _count_steps_on_the_cpu(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """That is where the other implementations keep the count."""
    for group in state_dict["param_groups"]:
        for index in () if _has_chosen(group) else group["params"]:
            if "step" in (state := state_dict["state"].get(index, {})) and not state["step"].is_cpu:
                state_dict["state"][index] = state | {"step": state["step"].cpu()}


def _updated(group: Group) -> list[Tensor]:
    return [weight for weight in group["params"] if weight.grad is not None]


def _has_chosen(group: Group) -> bool:
    is_special = group.get("capturable") or group.get("differentiable")
    return bool(is_special or group.get("fused") is not None or group.get("foreach") is not None)


def _can_fuse(optimizer: Optimizer, group: Group) -> bool:
    if _has_chosen(group) or any(isinstance(x, Tensor) for x in (group["lr"], *group.get("betas", ()))):
        return False
    weights = _updated(group)
    states = [optimizer.state.get(weight, {}) for weight in weights]
    # Fused SGD starts the momentum of all its parameters at once, or of none.
    if group.get("momentum") and len({state.get("momentum_buffer") is None for state in states}) > 1:
        return False
    return len(set(weights)) == len(weights) and all(map(_suits_kernel, weights, states))


def _suits_kernel(weight: Tensor, state: dict[str, Any]) -> bool:
    """The kernel walks the memory of a weight, its gradient and its state side by side."""
    if type(weight) not in (nn.Parameter, Tensor) or weight.dtype not in _DTYPES or weight.layout != torch.strided:
        return False
    is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    if not (is_dense and (weight.is_cpu or weight.is_cuda)):
        return False
    if "step" in state and getattr(state["step"], "dtype", None) != torch.float32:
        return False
    others: tuple[Any, ...] = (weight.grad, *(x for name, x in state.items() if name != "step" and x is not None))
    form = Tensor, torch.strided, weight.dtype, weight.device, weight.shape, False
    return all(
        (type(x), x.layout, x.dtype, x.device, x.shape, x.is_neg()) == form and x.stride() == weight.stride()
        for x in others
    )
