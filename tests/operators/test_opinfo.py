"""Results and gradients on PyTorch's OpInfo samples are eager's, and come from ONNX Runtime."""

import random

import pytest
import torch
from opinfo_kit import OPERATORS, VARIANTS, check, samples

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
        f"{name}-symbolic" for name in ("geqrf", "histogram", "histogramdd", "nn.functional.fractional_max_pool3d")
    ],
    "torch cannot trace a count that is a tensor, so Dynamo ends the graph before it": ["tensor_split-float32"],
    "the exact gradient is zero, and eager's is its own rounding": [
        "native_layer_norm-float32",
        "nn.functional.layer_norm-strided",
    ],
    "torch traces a formula whose rounding of bytes can differ from its kernel's by one": [
        "nn.functional.interpolate.bilinear-uint8",
        "nn.functional.upsample_bilinear-uint8",
    ],
    "eager itself refuses these strides": [
        "view_as_complex-strided",
        "as_strided_scatter-strided",
        *(["native_group_norm-strided"] if torch.__version__ >= "2.13" else []),  # It had no OpInfo before.
    ],
    "a tensor with gaps is filled as a dense one, which draws other numbers": ["normal.in_place-strided"],
    "torch traces another dtype for the saved moments than its kernel gives": [
        "_batch_norm_with_update-bfloat16",
        "_batch_norm_with_update-float16",
    ],
    "a result whose size depends on the data needs Dynamo to name that size": [
        "masked_select-bfloat16",
        "masked_select-float16",
        "repeat_interleave-strided",
    ],
}
"""For each cause, the cases that it explains."""

REASONS_TO_FALL_BACK = ("it has no symbolic", "ONNX Runtime has no torch.complex")
DTYPES_WITH_EVERY_KERNEL = (torch.float32, torch.bfloat16, torch.float16)

CASES = [f"{name}-{kind}" for kind, variant in VARIANTS.items() for name, op in OPERATORS.items() if variant.suits(op)]
BY_DEFAULT = set(random.Random(0).sample(CASES, 400))


def marks(case):
    expected = [pytest.mark.xfail(reason=cause) for cause, cases in EXPECTED_FAILURES.items() if case in cases]
    return expected if case in BY_DEFAULT else [*expected, pytest.mark.slow]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [pytest.param(case, marks=marks(case)) for case in CASES])
def test_operator(case):
    name, kind = case.rsplit("-", 1)
    variant = VARIANTS[kind]
    reasons = REASONS_TO_FALL_BACK
    if variant.dtype not in DTYPES_WITH_EVERY_KERNEL:
        reasons += (
            "ONNX Runtime has no kernel",
            "ONNX Runtime computes integer powers",
            "ONNX Runtime rounds",
            "ONNX Runtime refuses it",
        )
    for sample in samples(OPERATORS[name], variant):
        print(sample)
        assert [fallback for fallback in check(sample, variant) if not fallback.reason.startswith(reasons)] == []


def test_every_expected_failure_is_a_case():
    assert set().union(*EXPECTED_FAILURES.values()) <= set(CASES)
