"""Small models, and a comparison with eager, for the tests of everything before the graph."""

import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ort_strategy import ORTModule, report


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


class Net(nn.Module):
    """Two layers with `between(self, hidden)` between them."""

    def __init__(self, between=None, **attributes):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.between = between
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(hidden if self.between is None else self.between(self, hidden))


def compiled(model, **options):
    torch.compiler.reset()  # What an earlier test made Dynamo skip would stay skipped.
    return torch.compile(model, backend="ort", options=options)


def wrapped(model, **options):
    return ORTModule(model, options)


def step(model, *args, **kwargs):
    """The outputs of one call, and the gradients of their squares."""
    model.zero_grad()
    outputs = [leaf for leaf in pytree.tree_leaves(model(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    if losses := [output.square().mean() for output in outputs if output.requires_grad]:
        sum(losses).backward()
    return outputs, [parameter.grad for parameter in model.parameters()]


def products_in_torch(function):
    """How many matrix products torch computes during `function()`."""
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name in ("aten::mm", "aten::addmm", "aten::bmm") for event in profile.events())


class Pair:
    """A model on ONNX Runtime, and an eager copy of it."""

    def __init__(self, model, wrap=wrapped, **options):
        self.eager, self.model = copy.deepcopy(model), model
        self.ort = wrap(model, **options)

    def __iter__(self):
        return iter((self.eager, self.model))

    @property
    def report(self):
        return report(self.ort)

    def check(self, *args, **kwargs):
        """One step gives eager's outputs, gradients and buffers, and runs a session."""
        args = args if args or kwargs else (torch.randn(5, 4),)
        calls = self.report.ort_calls
        torch.testing.assert_close(step(self.ort, *args, **kwargs), step(self.eager, *args, **kwargs))
        torch.testing.assert_close(dict(self.model.named_buffers()), dict(self.eager.named_buffers()))
        assert self.report.ort_calls > calls
