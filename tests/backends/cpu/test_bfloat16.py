"""Each way of multiplying bfloat16, forced in turn. Gradients are no further from float64's than eager's are."""

import copy
from collections import Counter

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_strategy import ORTModule, report
from ort_strategy.backends.cpu import Bfloat16
from ort_strategy.runtime.native import bfloat16_level, kernel_library

ISA = getattr(kernel_library(), "isa", "portable")
pytestmark = pytest.mark.skipif(ISA == "portable", reason="no native products")


@pytest.fixture(params=["float32", "native", "torch"])
def kernels(request, monkeypatch):
    if request.param == "native" and ISA == "avx512" and not bfloat16_level():
        pytest.skip("this CPU lacks the instructions: set ORT_STRATEGY_ISA=avx2")
    monkeypatch.setenv("ORT_STRATEGY_BFLOAT16", request.param)
    return request.param


def gradients(module, x, autocast=True):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = module(x)
    loss = y.double().mul(torch.arange(y.numel()).view(y.shape).sin()).sum()
    return y, torch.cat([each.flatten().double() for each in torch.autograd.grad(loss, list(module.parameters()))])


def operators_of(model, x, folder):
    """Compares with eager. Rounding is random, so one draw of either error may be a little above the other."""
    wrapped = ORTModule(copy.deepcopy(model), {"strict": True, "save_onnx": folder})
    _, exact = gradients(copy.deepcopy(model).double(), x.double(), autocast=False)
    (y, ours), (expected, eagers) = gradients(wrapped, x), gradients(model, x)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    assert (ours - exact).norm() <= 1.1 * (eagers - exact).norm()
    assert report(wrapped).ort_calls >= 2
    nodes = [node for file in folder.glob("*.onnx") for node in onnx.load(file).graph.node]
    halves = [any(each.name == "bfloat16" and each.i for each in node.attribute) for node in nodes]
    return Counter("Half" * is_half + node.op_type for node, is_half in zip(nodes, halves, strict=True))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(37, 3 * 33), nn.Linear(33, 51, bias=False)

    def forward(self, x):
        q, k, v = self.first(x).chunk(3, -1)
        return self.last(F.gelu((q @ k.mT).softmax(-1) @ v))


def test_products(kernels, tmp_path):
    counts = operators_of(Attention(), torch.randn(5, 19, 37), tmp_path)
    assert counts[{"float32": "Product", "native": "HalfProduct", "torch": "Aten"}[kernels]] == 11


def test_convolutions(kernels, tmp_path):
    first = nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.SiLU(), nn.Conv2d(12, 12, 3, groups=12)
    last = nn.Conv2d(12, 20, 3, stride=2, groups=2), nn.Tanh(), nn.ConvTranspose2d(20, 6, 2, stride=2)
    counts = operators_of(nn.Sequential(*first, *last), torch.randn(3, 3, 17, 14), tmp_path)
    halves, wholes = {"float32": (0, 7), "native": (4, 3), "torch": (0, 0)}[kernels]
    assert (counts["HalfConvolution"], counts["Convolution"]) == (halves, wholes)
    assert counts["HalfConvolutionFilterGrad"] == 3 * (kernels == "native")


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer(9, 21, num_layers=2)

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kernels, layer, tmp_path):
    if layer is nn.LSTM and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("eager cannot run it on this CPU")
    counts = operators_of(Sequence(layer), torch.randn(11, 4, 9), tmp_path)
    assert counts["HalfRecurrence" if kernels == "native" else "Recurrence"] == 2


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("ORT_STRATEGY_BFLOAT16", "amx")
    with pytest.raises(ValueError, match="Choose from float32, native, torch"):
        Bfloat16.chosen_for(kernel_library())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_eager_copies_may_change_before_backward(kernels, dtype):
    class Gain(nn.Linear):
        def forward(self, x):
            return super().forward(x.float().square() if x.dtype == torch.bfloat16 else x)

    def outcome(module):
        source = torch.linspace(-1, 1, 24, dtype=dtype).view(3, 8).requires_grad_()
        x = source * 1
        with torch.autocast("cpu", torch.bfloat16):
            y = module(x)
        with torch.no_grad():
            x.zero_()
            module.weight.mul_(2)
        return torch.autograd.grad(y.sum(), [source, module.weight])

    model = Gain(8, 4)
    wrapped = ORTModule(copy.deepcopy(model), {"strict": True})
    torch.testing.assert_close(outcome(wrapped), outcome(model), rtol=1e-2, atol=1e-2)
    assert report(wrapped).ort_calls
