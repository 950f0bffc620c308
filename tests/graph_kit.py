"""Compiles a function of tensors as the backend would, but without Dynamo, which costs more than all the rest."""

import contextlib
import warnings
from unittest import mock

import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from ort_strategy import Options
from ort_strategy.backends.cpu.stock import QUICKER_IN_TORCH
from ort_strategy.compiler.graph import compile_graph
from ort_strategy.debug import DebugOptions
from ort_strategy.diagnostics.statistics import PROCESS, Export
from ort_strategy.errors import ORTWarning

_KERNEL_LIBRARY = "ort_strategy.backends.kernel_library"

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tensors_in(results):
    return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)]


class Compiled:
    """`function` on ONNX Runtime. It gives a list of tensors. `symbolic` makes every size above 1 a symbol."""

    def __init__(self, function, inputs, *, symbolic=False, native=True):
        self.export = Export()
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        examples = [mode.from_tensor(x, static_shapes=not symbolic) for x in inputs]
        module = _as_module(function, len(inputs), len(tensors_in(function(*map(fresh, inputs)))))
        kernels = contextlib.nullcontext() if native else mock.patch(_KERNEL_LIBRARY, lambda: None)
        with tracing(TracingContext(mode)), kernels, warnings.catch_warnings(action="ignore", category=ORTWarning):
            self._function, _ = compile_graph(module, examples, Options(torch_rng=True), DebugOptions(), self.export)

    def __call__(self, *inputs):
        return list(self._function(*inputs))

    @property
    def fallbacks(self):
        """What runs in torch against the package's will."""
        return [fallback for fallback in self.export.fallbacks if not fallback.deliberate]


def on_ort(function, *inputs, **how):
    """The `outcome` of a function that runs in sessions, with nothing falling back."""
    compiled, calls = Compiled(function, inputs, **how), PROCESS.ort_calls
    result = outcome(compiled, inputs)
    # With the native kernels, a few operators are torch's on purpose. Their ONNX form is what the stock variant tests.
    assert PROCESS.ort_calls > calls or {each.reason for each in compiled.export.fallbacks} == {QUICKER_IN_TORCH}
    assert compiled.fallbacks == []
    return result


def _as_module(function, inputs, results):
    def call(*tensors):
        return tensors_in(function(*tensors))

    graph = fx.Graph()
    called = fx.Proxy(graph.call_function(call, tuple(graph.placeholder(f"x{index}") for index in range(inputs))))
    graph.output(tuple(called[index].node for index in range(results)))
    return fx.GraphModule({}, graph)


def fresh(x):
    """A leaf with the values and strides of `x`, in memory of its own."""
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def outcome(function, inputs):
    """The results of one call, its inputs afterwards, and their gradients for fixed incoming ones."""
    inputs = [fresh(x) for x in inputs]
    torch.manual_seed(42)  # The seed that OpInfo's random operators set for themselves.
    results = tensors_in(function(*inputs))
    differentiable, leaves = ([x for x in tensors if x.requires_grad] for tensors in (results, inputs))
    if not (differentiable and leaves):
        return {"results": results, "inputs": inputs}
    generator = torch.Generator().manual_seed(0)
    incoming = [torch.randn(y.shape, generator=generator).to(y) for y in differentiable]
    with warnings.catch_warnings(action="ignore", category=ORTWarning):
        gradients = torch.autograd.grad(differentiable, leaves, incoming, allow_unused=True)
    return {"results": results, "inputs": inputs, "gradients": gradients}


def assert_same(actual, expected, tolerance=None):
    """Equal up to rounding, which is measured against the largest finite element of each tensor."""
    actual, structure = pytree.tree_flatten_with_path(actual)
    assert structure == pytree.tree_structure(expected)
    for (path, ours), theirs in zip(actual, pytree.tree_leaves(expected), strict=True):
        name = pytree.keystr(path)
        if ours is None or theirs is None:
            assert ours is theirs, f"{name} is None on one side only"
            continue
        assert (ours.layout, ours.requires_grad) == (theirs.layout, theirs.requires_grad), name
        ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
        is_exact = not (theirs.is_floating_point() or theirs.is_complex())
        relative = 0 if is_exact else tolerance or TOLERANCES.get(theirs.dtype.to_real(), 0)
        scale = theirs.abs().double().nan_to_num(0, 0).max().item() if relative and theirs.numel() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=relative, atol=relative * max(scale, 1), equal_nan=True, msg=f"{name}: {{}}".format
        )
