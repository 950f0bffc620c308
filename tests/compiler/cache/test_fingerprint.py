"""Code that behaves otherwise has another fingerprint, or none."""

import dataclasses
import functools
import time

import numpy
import pytest
import torch

from ort_strategy.compiler.cache.fingerprint import fingerprint
from ort_strategy.errors import Uncacheable

SOURCES = {
    "body": "def f(x): return x * {}",
    "global": "n = {}\ndef f(x): return x * n",
    "default": "def f(x, *, n={}): return x * n",
    "helper": "def g(): return {}\ndef f(x): return [g() for _ in x]",
    "closure": "def make(n): return lambda x: x * n\nf = make({})",
    "partial": "f = functools.partial(torch.mul, other={})",
    "cached": "@functools.cache\ndef g(): return {}\ndef f(x): return x * g()",
    "method": "class C:\n def g(self): return {}\nf = C().g",
    "inherited": "class B: n = {}\nclass C(B): pass\ndef f(x): return x * C.n",
    "unpickled": "class C:\n def __getstate__(self): return None\nf = C()\nf.n = {}",
    "dataclass": "C = dataclasses.make_dataclass('C', [], namespace=dict(n={}))\ndef f(x): return x * C.n",
    "tensor": "t = torch.tensor([0, {}])\ndef f(x): return x * t",
    "array": "a = numpy.array([0, {}])\ndef f(x): return x * a",
    "wrapper": "f = torch.set_grad_enabled({} == 1).clone()(torch.nn.functional.relu); torch.set_grad_enabled(True)",
}


def defined(source):
    scope = {"__name__": "script", **{m.__name__: m for m in (dataclasses, functools, numpy, time, torch)}}
    exec(source, scope)
    return scope["f"]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_an_edit_shows_and_nothing_else_does(source):
    first, again, edited = (fingerprint(defined(source.format(n))) for n in (1, 1, 2))
    assert first == again != edited


@pytest.mark.parametrize(
    "body", ["time.time()", "open(x)", "torch.load(x)", "getattr(torch, x)", "eval(x)", "import json; json.n"]
)
def test_what_reaches_outside_has_no_fingerprint(body):
    with pytest.raises(Uncacheable):
        fingerprint(defined(f"def f(x): {body}"))
