"""Common layers match eager, forward and backward, and each takes the few kernel calls that it should."""

import math

import onnx
import pytest
import torch
import torch.nn.functional as F

from ort_strategy import Options
from ort_strategy.runtime.native import kernel_library

pytestmark = pytest.mark.skipif(not kernel_library(), reason="needs the native kernels")

ACTIVATIONS, FEATURES = (3, 7, 38), (38,)


def rms_norm(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def tanh_gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def rotary(x):
    first, second = x.chunk(2, -1)
    return x * 0.8 + torch.cat([-second, first], -1) * 0.6


def residual_layer_norm(x, residual, gain, bias):
    return F.layer_norm(x + residual, FEATURES, gain, bias)


def plane_norm(x):
    centred = x - x.mean((0, 2, 3), keepdim=True)
    return (centred * (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).rsqrt()).relu()


def squared_error(x, y):
    return (x - y).square().sum()


def gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return result, *torch.autograd.grad(result, inputs, weights)


def on_ort(function, folder, dynamic=False):
    torch.compiler.reset()
    return torch.compile(function, backend="ort", dynamic=dynamic, options=Options(strict=True, save_onnx=folder))


def operators(folder):
    """Those that do any work, forward and backward together."""
    names = [node.op_type for path in folder.glob("*.onnx") for node in onnx.load(path).graph.node]
    return [name for name in names if name != "Reshape"]


@pytest.mark.parametrize(
    ("layer", "shapes", "kernels"),
    [
        (rms_norm, [ACTIVATIONS, FEATURES], 2),
        (tanh_gelu, [ACTIVATIONS, FEATURES], 2),
        (swiglu, [ACTIVATIONS], 2),
        (rotary, [ACTIVATIONS], 2),
        (residual_layer_norm, [ACTIVATIONS, ACTIVATIONS, FEATURES, FEATURES], 2),
        (lambda x: F.gelu(x).softmax(-1), [ACTIVATIONS], 2),
        (lambda x: x.log_softmax(-1), [()], 2),
        (squared_error, [ACTIVATIONS, ACTIVATIONS], 2),
        (plane_norm, [(3, 5, 7, 9)], 14 if torch.__version__ < "2.16" else 15),  # Its gradient has another formula.
    ],
)
def test_a_layer_is_a_few_kernel_calls(layer, shapes, kernels, tmp_path):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(gradients(on_ort(layer, tmp_path), inputs), gradients(layer, inputs))
    assert set(operators(tmp_path)) == {"FusedRows"}
    assert len(operators(tmp_path)) <= kernels


def test_symbolic_sizes_fuse_as_well(tmp_path):
    torch.manual_seed(0)
    compiled = on_ort(residual_layer_norm, tmp_path, dynamic=True)
    for rows in [(3, 7), (2, 131)]:
        inputs = [torch.randn(shape) for shape in [(*rows, 38), (*rows, 38), FEATURES, FEATURES]]
        torch.testing.assert_close(
            gradients(compiled, inputs), gradients(residual_layer_norm, inputs), rtol=1e-5, atol=1e-4
        )
    assert operators(tmp_path) == ["FusedRows"] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_where_eager_does(dtype, tmp_path):
    def layer(x, y):
        return (x * y + 2048) * y - x

    torch.manual_seed(0)
    inputs = [torch.randn(ACTIVATIONS).to(dtype) for _ in range(2)]
    torch.testing.assert_close(gradients(on_ort(layer, tmp_path), inputs), gradients(layer, inputs), rtol=0, atol=0)
    assert operators(tmp_path) == ["FusedRows"] * 2


NORMS = {
    "batch": lambda x, gain: F.batch_norm(x, None, None, gain, gain, training=True),
    "group": lambda x, gain: F.group_norm(x, 2, gain, gain),
    "instance": lambda x, gain: F.instance_norm(x, weight=gain, bias=gain),
    "layer": lambda x, gain: F.layer_norm(x, [6], gain, gain),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_with_float32_parameters_keeps_float32_statistics(name, tmp_path):
    """The mean is far from zero, so rounding it to bfloat16 would show in the gradients."""
    torch.manual_seed(0)
    x, gain = (torch.randn(3, 6, 5, 6) + 20).bfloat16(), torch.randn(6)
    actual, expected = (gradients(norm, [x, gain]) for norm in (on_ort(NORMS[name], tmp_path), NORMS[name]))
    # Eager's layer norm sums the gain's gradient in bfloat16, so that one is compared with its float32 sum.
    *_, exact = gradients(lambda x, gain: NORMS[name](x.float(), gain).bfloat16(), [x, gain])
    for ours, eagers, tolerance in zip(actual, (*expected[:2], exact), (4e-3, 4e-3, 1e-4), strict=True):
        assert ours.dtype == eagers.dtype
        assert (ours - eagers).float().norm() <= tolerance * eagers.float().norm()
    assert operators(tmp_path)


def test_backward_draws_the_dropout_mask_of_forward(tmp_path):
    def block(x, bias, residual):
        return F.dropout(x + bias, 0.25) + residual

    torch.manual_seed(0)
    inputs = [torch.rand(ACTIVATIONS) + 1, torch.rand(FEATURES), torch.rand(ACTIVATIONS)]
    results = gradients(on_ort(block, tmp_path), inputs)
    kept = results[0] != inputs[2]
    assert 0.65 < kept.float().mean() < 0.85
    torch.testing.assert_close(
        results, gradients(lambda x, bias, residual: (x + bias) * kept / 0.75 + residual, inputs)
    )
    assert operators(tmp_path) == ["FusedRows"] * 2


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_an_embedding_gradient_is_native(settings, tmp_path):
    torch.manual_seed(0)
    indices, table = torch.randint(11, (5, 13)), torch.randn(11, 7)

    def lookup(table):
        return F.embedding(indices, table, **settings)

    torch.testing.assert_close(gradients(on_ort(lookup, tmp_path), [table]), gradients(lookup, [table]))
    assert "EmbeddingGrad" in operators(tmp_path)
