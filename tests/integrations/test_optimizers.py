"""Stock optimizers run fused, and nothing else about them changes."""

import copy
import functools
import gc
import weakref

import lightning
import pytest
import torch
from lightning_kit import Classifier, assert_same_change, fit_both, mlp, seeded, weights
from torch import nn
from torch.optim import SGD, Adam, AdamW

from ort_strategy import fuse_optimizer

OPTIMIZERS = [
    AdamW,
    functools.partial(Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    functools.partial(SGD, lr=0.1),
    functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
]


def fused_updates(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(
        event.name.startswith("aten::_fused_") and not event.cpu_parent.name.startswith("aten::")
        for event in profile.events()
    )


def train(model, optimizer, steps=3, loss_of=lambda model, step: model(torch.ones(2, 6) * step).sin().sum()):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        scheduler.step()


def compare(build_optimizer, build=mlp, **arguments):
    """Gives the number of fused updates."""
    start, plain, fused = (seeded(build) for _ in range(3))
    optimizers = build_optimizer(plain.parameters()), fuse_optimizer(build_optimizer(fused.parameters()))
    train(plain, optimizers[0], **arguments)
    count = fused_updates(lambda: train(fused, optimizers[1], **arguments))
    assert_same_change(*map(weights, (start, plain, fused)))
    expected, actual = (each.state_dict() for each in optimizers)
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])
    return count


@pytest.mark.parametrize("build_optimizer", OPTIMIZERS)
def test_updates_and_state_are_those_of_the_plain_optimizer(build_optimizer):
    assert compare(build_optimizer) == 3


@pytest.mark.parametrize("choice", [{"foreach": True}, {"foreach": False}, {"fused": False}, {"lr": torch.tensor(0.1)}])
def test_the_users_choice_stands(choice):
    assert compare(lambda parameters: AdamW(parameters, **copy.deepcopy(choice))) == 0


def test_a_parameter_whose_first_gradient_comes_late():
    def loss_of(model, step):
        return model[: 1 if step == 1 else 3](torch.ones(2, 6)).sin().sum()

    assert compare(OPTIMIZERS[-1], loss_of=loss_of) == 2


def test_what_the_kernels_cannot_take():
    def lookup(model, step):
        return model(torch.tensor([step])).sin().sum()

    assert compare(OPTIMIZERS[2], lambda: nn.Embedding(5, 2, sparse=True), loss_of=lookup) == 0

    def transposed_gradient(model, step):
        model[0].weight.grad = torch.arange(60.0).view(6, 10).t()
        return model[0].bias.sum()

    assert compare(AdamW, loss_of=transposed_gradient) == 0


def test_a_failed_step_leaves_no_trace():
    optimizer = fuse_optimizer(AdamW(mlp().parameters()))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["fused"] is None
    assert optimizer.step(closure=lambda: 7) == 7


def test_autograd_still_sees_that_a_weight_has_changed():
    model = mlp()
    optimizer, loss = fuse_optimizer(AdamW(model.parameters())), model(torch.ones(2, 6)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_optimizer_is_freed():
    alive = weakref.ref(fuse_optimizer(AdamW(mlp().parameters())))
    gc.collect()
    assert alive() is None


def test_another_optimizer_is_refused():
    with pytest.raises(TypeError, match="not a RMSprop"):
        fuse_optimizer(torch.optim.RMSprop(mlp().parameters()))


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 5e-2)])
def test_the_strategy_fuses_until_teardown_and_still_clips(precision, tolerance):
    models = []
    arguments = {"precision": precision, "gradient_clip_val": 0.01, "tolerance": tolerance}
    assert fused_updates(lambda: models.extend(fit_both(Classifier, **arguments))) == 4
    (optimizer,) = models[1].trainer.optimizers
    assert fused_updates(optimizer.step) == 0


def test_fabric_fuses():
    model = mlp()
    model, optimizer = lightning.Fabric(accelerator="cpu", strategy="ort").setup(model, AdamW(model.parameters()))
    assert fused_updates(lambda: train(model, optimizer)) == 3


@pytest.mark.parametrize("arguments", [{}, {"closure": lambda: 7}])
def test_hooks_see_a_plain_optimizer_whenever_they_were_added(arguments):
    def note(optimizer, args, kwargs):
        seen.append((args[1:], kwargs, optimizer.param_groups[0]["fused"]))

    model, seen = mlp(), []
    optimizer = AdamW(model.parameters())
    optimizer.register_step_post_hook(lambda optimizer, *_: note(optimizer, (), arguments))
    fuse_optimizer(optimizer).register_step_pre_hook(note)
    model(torch.ones(2, 6)).sum().backward()
    assert fused_updates(lambda: [optimizer.step(**arguments) for _ in range(3)]) == 2
    assert seen == [((), arguments, None)] * 6


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_that_is_given_twice():
    assert compare(lambda parameters: AdamW(2 * list(parameters))) == 0
