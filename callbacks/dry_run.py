"""Runs a training step in such a way that the real run cannot tell."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

# What every module has (its children, its hooks) is structure; only its tensors are state.
_STRUCTURE = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class StepEnded(BaseException):
    """Leaves a dry run's step early. It is no `Exception`, so that the user's handlers let it through."""

    def __init__(self, value: Any) -> None:
        self.value = value


@contextmanager
def dry_run(trainer: Any, module: Any) -> Iterator[None]:
    """Give `module` copies of its weights, buffers and attributes, and put the originals back afterwards.

    The copies have no gradients and none of DDP's hooks. Logging does nothing. The random state and the learning
    rates are restored.
    """
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    tables = [vars(part) for part in (*module.modules(), trainer.strategy, *schedulers)]
    tables += [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    originals = [dict(table) for table in tables]
    weights = [(weight, weight.requires_grad, weight.grad) for weight in module.parameters()]
    copies: dict[int, Any] = {}
    try:
        for weight, _, _ in weights:
            weight.grad = None  # out of reach of a step that clears them in place
        for part in module.modules():
            state = vars(part)
            state.update({name: _duplicate(value, copies) for name, value in state.items() if name not in _STRUCTURE})
            if hasattr(part, "log_dict"):
                state["log"] = _ignore
        # Under manual optimisation, the step ends where it would first change something.
        module.manual_backward, trainer.strategy.optimizer_step = _end_at_backward, _end_at_optimizer_step
        with _isolated_randomness(module.device), torch.enable_grad():
            yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)
        for weight, requires_grad, gradient in weights:
            weight.requires_grad_(requires_grad).grad = gradient


def run_step(trainer: Any, module: Any, batch: Any, batch_idx: int) -> Any:
    """What `training_step` returns for a copy of `batch`, or the value that ended it early."""
    arguments = [copy_batch(batch), batch_idx]
    if len(inspect.signature(module.training_step).parameters) == 1:
        arguments.pop()
    try:
        with trainer.precision_plugin.train_step_context():
            return module.training_step(*arguments)
    except StepEnded as ended:
        return ended.value


def copy_batch(batch: Any) -> Any:
    """A batch is plain data, in a container of any class. One that cannot be copied whole has its tensors copied."""
    try:
        return copy.deepcopy(batch)
    except (RuntimeError, TypeError):
        return _duplicate(batch, {})


def takes_iterator(module: Any) -> bool:
    """Such a step fetches its own batches, so it cannot be run a second time."""
    return "dataloader_iter" in inspect.signature(module.training_step).parameters


@contextmanager
def _isolated_randomness(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _duplicate(value: Any, copies: dict[int, Any]) -> Any:
    """Copy tensors and the containers that hold them. `copies` keeps tied weights tied."""
    if id(value) not in copies:
        copies[id(value)] = duplicate = value
        if isinstance(value, (nn.Parameter, *_GENERATORS)):
            duplicate = copy.deepcopy(value)
        elif isinstance(value, Tensor):
            duplicate = value.detach().clone().requires_grad_(value.requires_grad)
        elif type(value) in (list, tuple):
            duplicate = type(value)(_duplicate(item, copies) for item in value)
        elif isinstance(value, MutableMapping):
            duplicate = copy.copy(value)
            for key, item in value.items():
                duplicate[key] = _duplicate(item, copies)
        elif isinstance(value, set | deque):
            duplicate = copy.copy(value)
        copies[id(value)] = duplicate
    return copies[id(value)]


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _end_at_backward(loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise StepEnded(loss)


def _end_at_optimizer_step(optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> NoReturn:
    closure()
    raise StepEnded(None)
