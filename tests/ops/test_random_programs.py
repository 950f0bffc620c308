"""Random programs of torch operators, on random shapes and layouts, give eager's results and gradients."""

import pytest
import torch
import torch.nn.functional as F
from graph_kit import assert_same, outcome
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from kernel_use import Calls

from ort_strategy import Options, ORTModule, report


def written_in_place(x, y, n):
    copy = x.clone()
    copy.transpose(0, -1)[n % 2 :: 2].mul_(2)
    copy[..., :1] += y.sum()
    return copy


def positions(x, dim):
    """Indices into `dim` that depend on the data and repeat. Where terms cancel, rounding would decide `x > 0`."""
    return (x.detach() > 0.1).long().cumsum(dim) % x.shape[dim]


# Each takes two earlier values and a small number. A step that eager refuses is left out of the program.
STEPS = {
    "add": lambda x, y, n: x + y,
    "subtract": lambda x, y, n: torch.sub(x, y, alpha=n),
    "multiply": lambda x, y, n: x * y,
    "divide": lambda x, y, n: x / (y * y + 1),
    "scale by size": lambda x, y, n: x / (x.shape[n % x.dim()] + 1) ** 0.5,
    "activate": lambda x, y, n: [torch.tanh, F.gelu, F.silu, F.softplus, torch.relu, torch.sin][n](x),
    "choose": lambda x, y, n: torch.where(x > 0.1, y, x * n),
    "clamp": lambda x, y, n: x.clamp(-0.7, n + 0.3),
    "count": lambda x, y, n: x * (y > 0.1).sum(-1, keepdim=True),
    "sum": lambda x, y, n: x.sum(n % x.dim(), keepdim=n < 3),
    "sum of several": lambda x, y, n: x.sum([0, -1] if n % 2 else [0, 1], keepdim=True),
    "centre": lambda x, y, n: y - x.mean(n % x.dim(), keepdim=True),
    "max": lambda x, y, n: x.max(n % x.dim(), keepdim=True).values,
    "variance": lambda x, y, n: x.var(n % x.dim(), correction=0, keepdim=True),
    "cumsum": lambda x, y, n: x.cumsum(n % x.dim()),
    "softmax": lambda x, y, n: x.softmax(n % x.dim()),
    "log_softmax": lambda x, y, n: x.log_softmax(n % x.dim()),
    "layer_norm": lambda x, y, n: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "product": lambda x, y, n: x @ y.mT,
    "product over rows": lambda x, y, n: x.mT @ y,
    "product and sum": lambda x, y, n: x + (x @ y.mT) @ y,
    "linear": lambda x, y, n: F.linear(x, y.flatten(0, -2), y.sum(-1).flatten()),
    "attention": lambda x, y, n: F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=n % 2 == 1),
    "cross_entropy": lambda x, y, n: F.cross_entropy(x, positions(x, 1)[:, -1], ignore_index=n, reduction="none"),
    "transpose": lambda x, y, n: x.transpose(n % x.dim(), -1),
    "flatten": lambda x, y, n: x.flatten(n % 2, n % 2 + 1),
    "split heads": lambda x, y, n: x.unflatten(-1, (2, -1)).transpose(-2, -3),
    "expand": lambda x, y, n: x.unsqueeze(n % x.dim()).expand(2, *[-1] * (x.dim() + 1)).flatten(0, 1),
    "slice": lambda x, y, n: x.transpose(0, n % x.dim())[n % 3 :: n % 2 + 1].transpose(0, n % x.dim()),
    "drop last": lambda x, y, n: x[:, : -1 - n % 2],
    "select": lambda x, y, n: x.select(n % x.dim(), -1),
    "concatenate": lambda x, y, n: torch.cat([x, -y], n % x.dim()),
    "rotate halves": lambda x, y, n: torch.cat(x.chunk(2, -1)[::-1], -1),
    "pad": lambda x, y, n: F.pad(x, (n - 1, 1, 1, 0), value=0.5),
    "roll": lambda x, y, n: x.roll(n, n % x.dim()).flip(0),
    "triangle": lambda x, y, n: x.tril(n - 2),
    "gather": lambda x, y, n: x.gather(n % x.dim(), positions(x, n % x.dim())),
    "scatter": lambda x, y, n: x.scatter_add(n % x.dim(), positions(x, n % x.dim()), y.expand_as(x)),
    "index": lambda x, y, n: x[:, positions(x, 1).flatten()[:3]],
    "in place": written_in_place,
    "detach": lambda x, y, n: x * y.detach(),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.stack([x, x], -1)[..., 1],
    "expanded": lambda x: x[:1].expand_as(x),
}

recent, small = st.integers(0, 4), st.integers(0, 5)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), recent, recent, small), min_size=10, max_size=24)
sizes = st.tuples(st.sampled_from([3, 2, 5, 1, 0]), st.sampled_from([7, 4, 17, 9, 1]))


def run(program, *inputs):
    values = list(inputs)
    for name, first, second, number in program:
        values.append(STEPS[name](values[-1 - first % len(values)], values[-1 - second % len(values)], number))
    return values


def as_function(program):
    # Results that other results are computed from are covered too.
    return lambda *inputs: [
        value * 1.5 if back % 2 else value for back, value in enumerate(run(program, *inputs)[:2:-3])
    ]


def accepted_steps(program, calls):
    accepted = []
    for step in program:
        try:
            results = [run([*accepted, step], *inputs)[-1] for inputs in calls]
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        if all(y.numel() < 20_000 and y.dim() < 6 and (y.abs() < 100).all() for y in results):
            accepted.append(step)
    return accepted


def is_well_conditioned(function, inputs):
    """Whether eager itself is near the exact result, which rules out comparisons that rounding decides."""
    single, double = (outcome(function, [x.to(dtype) for x in inputs]) for dtype in (torch.float32, torch.float64))
    pairs = zip([*single["results"], *single["gradients"]], [*double["results"], *double["gradients"]], strict=True)
    return all(x is None or torch.allclose(x.double(), y, rtol=1e-4, atol=1e-5) for x, y in pairs)


def check(program, shapes, width, layout):
    torch.manual_seed(0)
    calls = [
        [LAYOUTS[layout](torch.randn(batch, length, width)), torch.randn(batch, length, width), torch.randn(width)]
        for batch, length in shapes
    ]
    program = accepted_steps(program, calls)
    function, calls = as_function(program), [[x.requires_grad_() for x in inputs] for inputs in calls]
    assume(len(program) > 3 and all(is_well_conditioned(function, inputs) for inputs in calls))
    model = ORTModule(Calls(function), Options(strict=True))
    for inputs in calls:
        assert_same(outcome(model, inputs), outcome(function, inputs), tolerance=1e-4)
    assert report(model).ort_nodes


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_random_programs(examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
    @given(programs, st.tuples(sizes, sizes), st.sampled_from([6, 34, 1, 8]), st.sampled_from(list(LAYOUTS)))
    def holds(program, shapes, width, layout):
        check(program, shapes, width, layout)

    holds()
