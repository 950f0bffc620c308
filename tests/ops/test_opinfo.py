"""Results and gradients on PyTorch's OpInfo samples are eager's, and come from ONNX Runtime."""

import random

import pytest
import torch
from graph_kit import Compiled
from opinfo_fallbacks import IS_OLDER_ORT, LIMITS, WITHOUT_A_SYMBOLIC, is_listed, name_of
from opinfo_kit import OPERATORS, VARIANTS, check, samples

from ort_strategy.ops import symbolic_for

IS_OLDEST = torch.__version__ < "2.12"

EXPECTED_FAILURES = {
    "a weight that is not finite also meets the zeros of padding, so NaN spreads further than in eager": [
        f"nn.functional.conv{kind}{rank}d-nonfinite" for kind in ("", "_transpose") for rank in (1, 2, 3)
    ],
    "keys that a causal mask hides get a zero gradient, where eager multiplies zero by NaN": [
        "nn.functional.scaled_dot_product_attention-nonfinite"
    ],
    "torch traces another formula for the gradient, which does not divide infinity by itself": ["prod-nonfinite"],
    "padding that follows from a symbolic kernel size falls back": ["nn.functional.conv1d-symbolic"],
    "torch cannot trace it with symbolic sizes, so Dynamo ends the graph before it": [
        "geqrf-symbolic",
        "nn.functional.fractional_max_pool3d-symbolic",
        *(["histogram-symbolic", "histogramdd-symbolic"] if torch.__version__ < "2.16" else []),
    ],
    "torch cannot trace a count that is a tensor, so Dynamo ends the graph before it": ["tensor_split-float32"],
    "the exact gradient is zero, and eager's is its own rounding": [
        "native_layer_norm-float32",
        "nn.functional.layer_norm-strided",
    ],
    "torch traces a formula whose rounding of bytes can differ from its kernel's by one": [
        "nn.functional.interpolate.bilinear-uint8",
        "nn.functional.upsample_bilinear-uint8",
        *(["nn.functional.interpolate.bicubic-uint8"] if torch.__version__ >= "2.16" else []),
    ],
    "eager overflows in float16, where computing in float32 gives float64's value": (
        [] if IS_OLDEST else ["nn.functional.soft_margin_loss-float16"]
    ),
    "eager itself refuses these strides": [
        "view_as_complex-strided",
        "as_strided_scatter-strided",
        *(["native_group_norm-strided"] if "2.13" <= torch.__version__ < "2.14" else []),
    ],
    "a tensor with gaps is filled as a dense one, which draws other numbers": ["normal.in_place-strided"],
    "a result whose size depends on the data needs Dynamo to name that size": [
        "masked_select-bfloat16",
        "masked_select-float16",
        "repeat_interleave-strided",
    ],
}
"""For each cause, the cases that it explains."""

if IS_OLDEST:
    EXPECTED_FAILURES["AOTAutograd cannot trace it, so the graph runs in torch with a warning"] = [
        *(
            f"{nan}quantile-{kind}"
            for nan in ("", "nan")
            for kind in ("float32", "float64", "stock", "strided", "symbolic")
        ),
        "nanquantile-nonfinite",
        "trace-symbolic",
    ]

CASES = [f"{name}-{kind}" for kind, variant in VARIANTS.items() for name, op in OPERATORS.items() if variant.suits(op)]
BY_DEFAULT = set(random.Random(0).sample(CASES, 160))


def marks(case):
    expected = [pytest.mark.xfail(reason=cause) for cause, cases in EXPECTED_FAILURES.items() if case in cases]
    return expected if case in BY_DEFAULT else [*expected, pytest.mark.slow]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [pytest.param(case, marks=marks(case)) for case in CASES])
def test_operator(case):
    name, kind = case.rsplit("-", 1)
    variant = VARIANTS[kind]
    for sample in samples(OPERATORS[name], variant):
        print(sample)
        assert [fallback for fallback in check(sample, variant) if not is_listed(fallback, kind)] == []


def test_every_expected_failure_is_a_case():
    assert set().union(*EXPECTED_FAILURES.values()) <= set(CASES)


def test_what_is_listed_without_a_symbolic_has_none():
    names = set().union(*WITHOUT_A_SYMBOLIC.values())
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    assert [op for op in packets if any(symbolic_for(getattr(op, each)) for each in op.overloads())] == []


ARGUMENTS = {
    **dict.fromkeys(["gelu_backward", "mm", "pow"], lambda x: (x, x)),
    "addbmm": lambda x: (x, x[None], x[None]),
    "addmm": lambda x: (x, x, x),
    "addmv": lambda x: (x[0], x, x[0]),
    "baddbmm": lambda x: (x, x[None], x[None]),
    "bmm": lambda x: (x[None], x[None]),
    "index_add": lambda x: (x, 0, torch.arange(2), x),
}
"""For the operators that take more than one matrix."""


@pytest.mark.skipif(IS_OLDER_ORT, reason="the list is for later releases of ONNX Runtime")
@pytest.mark.parametrize(("reason", "kind", "name"), LIMITS)
def test_what_is_listed_for_a_dtype_still_falls_back(reason, kind, name):
    operator, arguments = getattr(torch.ops.aten, name), ARGUMENTS.get(name, lambda x: (x,))
    keywords = {"alpha": False} if name == "index_add" else {}
    compiled = Compiled(lambda x: operator(*arguments(x), **keywords), [torch.ones(2, 2, dtype=VARIANTS[kind].dtype)])
    assert [(name_of(each), each.reason[: len(reason)]) for each in compiled.fallbacks] == [(name, reason)]
