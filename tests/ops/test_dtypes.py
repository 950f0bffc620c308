"""A whole transformer block in each floating dtype, and promotion between dtypes."""

import itertools

import onnx
import pytest
import torch
import torch.nn.functional as F
from graph_kit import Compiled, assert_same, on_ort, outcome

from ort_strategy.ops.onnx_types import ONNX_DTYPES


def block(x, attention, up, down, labels):
    heads = F.linear(F.layer_norm(x, [32]), attention).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
    x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
    x = x + F.linear(F.silu(F.linear(F.rms_norm(x, [32], eps=1e-5), up)), down)
    return x, F.cross_entropy(x.flatten(0, 1), labels)


def inputs_in(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(3, 11, 32), *(torch.randn(shape) / 6 for shape in [(96, 32), (48, 32), (32, 48)])]
    # Values that every dtype holds exactly.
    return [*((x * 16).round().div(16).to(dtype).requires_grad_() for x in tensors), torch.randint(32, (33,))]


@pytest.mark.parametrize("native", [True, False])
def test_float64_is_never_computed_in_float32(native):
    inputs = inputs_in(torch.float64)
    assert_same(on_ort(block, *inputs, native=native), outcome(block, inputs), tolerance=1e-13)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_accurate_as_eagers(dtype, native):
    inputs, exact = inputs_in(dtype), outcome(block, inputs_in(torch.float64))
    actual, expected = on_ort(block, *inputs, native=native), outcome(block, inputs)
    assert_same(actual, expected)
    for ours, eagers, truth in zip(actual["gradients"], expected["gradients"], exact["gradients"], strict=True):
        assert (ours - truth).norm() <= 1.25 * (eagers - truth).norm()


def test_dtypes_promote_as_in_eager():
    def mix(*tensors):
        pairs = itertools.combinations(tensors, 2)
        mixed = [(x * y, x / (y + 1), x * y[1], x < y, torch.where(x > 0, x, y), torch.cat([x, y])) for x, y in pairs]
        return mixed, [(x * 2, x + 0.5, x.sum(), x.exp(), x == 1) for x in tensors]

    dtypes = [torch.bool, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64]
    inputs = [torch.tensor([0, 1.3, 2.7]).to(dtype) for dtype in dtypes]
    assert_same(on_ort(mix, *inputs), outcome(mix, inputs))


@pytest.mark.parametrize(
    ("function", "dtype", "falls_back"),
    [
        (lambda x: x.erf() * 2, torch.float64, {"aten.erf.default"}),
        (lambda x: x @ x + 1, torch.int16, {"aten.mm.default"}),
        (lambda x: (x * 1j).abs().sin(), torch.float32, {"aten.mul.Tensor", "aten.abs.default"}),
    ],
)
def test_only_the_operators_that_lack_a_dtype_fall_back(function, dtype, falls_back):
    inputs = [torch.tensor([[1, 2], [0, 3]], dtype=dtype)]
    compiled = Compiled(function, inputs)
    assert_same(outcome(compiled, inputs), outcome(function, inputs))
    assert {fallback.op for fallback in compiled.fallbacks} == falls_back
    assert compiled.export.ort_nodes == 1


def test_the_numbers_of_dtypes_are_onnxs():
    renamed = {torch.float32: "FLOAT", torch.float64: "DOUBLE"}
    for dtype, number in ONNX_DTYPES.items():
        assert onnx.TensorProto.DataType.Name(number) == renamed.get(dtype, str(dtype).removeprefix("torch.").upper())


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_have_eagers_whole_quotients_and_remainders(dtype, native):
    def divide(x, y, whole, single):
        x, y = x * 8, y * 2  # These run on ONNX Runtime.
        pairs = (x, y), (x, 0.3), (x, y[0].expand(x.shape)), (whole, y), (x * 256, whole), (single, y)
        quotients = [torch.div(*pair, rounding_mode=mode) for pair in pairs for mode in ("trunc", "floor")]
        return *quotients, *(op(*pair) for pair in pairs for op in (torch.remainder, torch.fmod)), 37.3 % y

    inputs = [*torch.randn(2, 5000).to(dtype), torch.randint(1, 3000, (5000,)), torch.tensor(37.3)]
    in_float32 = (inputs[0].float() * 8 / (inputs[1].float() * 2)).trunc().to(dtype)
    assert not torch.equal(divide(*inputs)[0], in_float32)
    assert_same(on_ort(divide, *inputs, native=native), outcome(divide, inputs), tolerance=0)
