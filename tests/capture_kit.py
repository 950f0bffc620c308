"""Small models, and a comparison with eager, for the tests of everything before the graph."""

import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ort_strategy import ORTModule, report
from ort_strategy.dynamo.compile_backend import ort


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


def by_dynamo(model, **options):
    """Under Dynamo's own settings, as a function or a block of a model is."""
    torch.compiler.reset()
    return torch.compile(model, backend=lambda graph, inputs: ort(graph, inputs, options=options))


def wrapped(model, **options):
    return ORTModule(model, options)


def step(model, *args, **kwargs):
    """The outputs of one call, and the gradients of their squares."""
    outputs = _forward(model, args, kwargs)
    return outputs, _backward(model, outputs)


def _forward(model, args, kwargs):
    model.zero_grad()
    return [leaf for leaf in pytree.tree_leaves(model(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]


def _backward(model, outputs):
    if losses := [output.square().mean() for output in outputs if output.requires_grad]:
        sum(losses).backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_on_ort(model):
    """A session has run, and nothing is in torch against the package's will."""
    found = report(model)
    assert found.ort_calls > 0 and all(fallback.deliberate for fallback in found.fallbacks), str(found)


def products_in_torch(function):
    """How many matrix products torch computes during `function()`."""
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name in ("aten::mm", "aten::addmm", "aten::bmm") for event in profile.events())


class Pair:
    """A model on ONNX Runtime, and an eager copy of it.

    `in_torch` lists what `check` lets torch run: all of "forward" or "backward", or how a fallback's `op` starts.
    """

    def __init__(self, model, wrap=wrapped, *, in_torch=(), **options):
        self.in_torch = tuple(in_torch)
        self.eager, self.model = copy.deepcopy(model), model
        self.ort = wrap(model, **options)

    def __iter__(self):
        return iter((self.eager, self.model))

    @property
    def report(self):
        return report(self.ort)

    def check(self, *args, **kwargs):
        """One step gives eager's outputs, gradients and buffers, and both of its passes run on ONNX Runtime."""
        args = args if args or kwargs else (torch.randn(5, 4),)
        start = self.report
        outputs = _forward(self.ort, args, kwargs)
        middle = self.report
        gradients = _backward(self.ort, outputs)
        end = self.report
        torch.testing.assert_close((outputs, gradients), step(self.eager, *args, **kwargs))
        torch.testing.assert_close(dict(self.model.named_buffers()), dict(self.eager.named_buffers()))
        assert end.ort_calls > start.ort_calls, f"no session ran\n{end}"
        self._assert_on_ort("forward", start, middle)
        if any(output.requires_grad for output in outputs):
            self._assert_on_ort("backward", middle, end)

    def _assert_on_ort(self, name, before, after):
        if name in self.in_torch:
            return
        assert after.ort_calls > before.ort_calls, f"{name} ran no session\n{after}"
        # One session proves little: it may hold a single operator, or a checkpoint's second forward.
        unwanted = [each.op for each in after.fallbacks if each not in before.fallbacks and not each.deliberate]
        assert all(op.startswith(self.in_torch) for op in unwanted), f"part of {name} fell back\n{after}"
