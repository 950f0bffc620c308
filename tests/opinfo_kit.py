"""PyTorch's own samples for its operators, in the variants that the package must get right."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from graph_kit import Compiled, assert_same, fresh, outcome
from torch.utils import _pytree as pytree

# Importing the samples would otherwise forbid setting torch's backend flags for the rest of the process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

_LARGEST = 20_000
_MOST_CONSIDERED = 200

_MOSTLY_IN_TORCH = ("linalg.", "fft.", "special.", "masked.", "signal.", "sparse.", "polygamma")
_LEFT_OUT = {
    "their results are uninitialised memory": ("empty", "new_empty", "resize"),
    "they have no CPU kernel": ("jiterator", "torch.ops.aten._efficient", "torch.ops.aten._flash"),
    "they cannot be traced, so Dynamo ends the graph before them": (
        *("allclose", "corrcoef", "cov", "equal", "linalg.lstsq", "to_sparse"),
        *("nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss"),
    ),
}
OPERATORS = {op.full_name: op for op in op_db if not any(map(op.name.startswith, _LEFT_OUT.values()))}


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype = torch.float32
    symbolic: bool = False
    native: bool = True
    strided: bool = False
    spoiled: bool = False
    """Whether some elements are replaced with NaN, infinities and zeros."""

    samples: int = 1
    """How many are tried for each operator."""

    def suits(self, op):
        is_worth_trying = self == VARIANTS["float32"] or not op.name.startswith(_MOSTLY_IN_TORCH)
        return is_worth_trying and self.dtype in op.supported_dtypes("cpu")


VARIANTS = {
    "float32": Variant(samples=2),
    "symbolic": Variant(symbolic=True),
    "stock": Variant(native=False),
    "strided": Variant(strided=True),
    "nonfinite": Variant(spoiled=True),
    **{name: Variant(getattr(torch, name)) for name in ("float64", "bfloat16", "float16", "int64", "uint8", "bool")},
}


@dataclass
class Sample:
    """One call, as a function of its tensors."""

    op: Any
    leaves: list[Any]
    structure: Any

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.op(*args, **kwargs)

    def __str__(self):
        shown = [f"{x.dtype}{list(x.shape)}"[6:] if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return f"{self.op.full_name}{pytree.tree_unflatten(shown, self.structure)}"


def samples(op, variant):
    """Some of the operator's samples. They are the same on every run, and differ between variants."""
    chance = random.Random(f"{op.full_name} {variant}")
    differentiable = op.supports_autograd and variant.dtype in op.supported_backward_dtypes("cpu")
    given = op.sample_inputs("cpu", variant.dtype, requires_grad=differentiable and variant.dtype.is_floating_point)
    found = []
    for each in itertools.islice(given, _MOST_CONSIDERED):
        each = each.noncontiguous() if variant.strided else each
        sample = Sample(op, *pytree.tree_flatten(((each.input, *each.args), each.kwargs)))
        # Dynamo never puts a sparse input into a graph.
        if all(x.layout == torch.strided and x.numel() <= _LARGEST for x in sample.tensors):
            found.append(sample)
    chosen = chance.sample(found, min(variant.samples, len(found)))
    for sample in chosen:
        sample.leaves = [_prepared(leaf, variant, chance) for leaf in sample.leaves]
    return chosen


def _prepared(leaf, variant, chance):
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if not (variant.spoiled and leaf.is_floating_point() and leaf.numel()):
        return fresh(leaf)
    spoiled = leaf.detach().clone(memory_format=torch.contiguous_format)
    for value in chance.sample([math.nan, math.inf, -math.inf, 0.0], 2):
        spoiled.view(-1)[chance.randrange(leaf.numel())] = value
    return spoiled.requires_grad_(leaf.requires_grad)


def _infinity_as_nan(x):
    """Which of the two comes out depends on the order of the arithmetic. Checks for divergence look for both."""
    return x.where(x.isfinite(), math.nan) if x.is_floating_point() and x.layout == torch.strided else x


def check(sample, variant):
    """Asserts that the results and gradients are eager's, and gives all that ran in torch, on purpose or not."""
    try:
        expected = outcome(sample, sample.tensors)
    except Exception:
        if variant.spoiled:
            return []
        raise
    compiled = Compiled(sample, sample.tensors, symbolic=variant.symbolic, native=variant.native)
    actual = outcome(compiled, sample.tensors)
    if variant.spoiled:
        actual, expected = pytree.tree_map_only(torch.Tensor, _infinity_as_nan, (actual, expected))
    assert_same(actual, expected)
    return compiled.export.fallbacks
