"""Runs a script twice, in eager and on ONNX Runtime, and compares all that it gives back."""

import random

import numpy
import torch
from lightning import Fabric
from torch import nn
from torch.utils import _pytree as pytree

from ort_strategy import ORTFabricStrategy, ORTModule, report


class Body(nn.Module):
    """Two layers, and a `forward` that is given as a function."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(5, 5), nn.Linear(5, 5), forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def rows(count=3):
    return torch.randn(count, 5)


def steps(model, count=3):
    results = []
    for _ in range(count):
        results.append(model(rows()))
        results[-1].sin().sum().backward()
    return results


def under_strategy(model, options):
    return Fabric(accelerator="cpu", strategy=ORTFabricStrategy(options)).setup_module(model).module


def outcome(build, script, wrap):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    model = build()
    wrapped = wrap(model)
    result = script(wrapped)
    state = [weight.grad for weight in model.parameters()], list(model.buffers())
    # What is drawn next shows whether the same was drawn before.
    return wrapped, (result, state, torch.rand(1), random.random(), numpy.random.rand())


def assert_as_eager(build, script=steps, wrap=ORTModule, on_ort=True, **options):
    """Gives the report."""
    _, expected = outcome(build, script, lambda model: model)
    wrapped, actual = outcome(build, script, lambda model: wrap(model, {"torch_rng": True, **options}))
    (actual, structure), (expected, expected_structure) = map(pytree.tree_flatten, (actual, expected))
    assert structure == expected_structure, f"{actual}\n{expected}"
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor | float):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)
        else:
            assert ours == theirs, (ours, theirs)
    assert report(wrapped).ort_calls > 0 or not on_ort, str(report(wrapped))
    return report(wrapped)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error).__name__
    return None
