"""Inputs on which some release of ONNX Runtime differs from torch, run on its stock operators alone."""

import pytest
import torch
import torch.nn.functional as F
from kernel_use import leaf, matches_eager, running_on_ort

from ort_strategy import backends
from ort_strategy.runtime.ort import IS_TRAINING_BUILD


@pytest.fixture(autouse=True)
def _without_native_kernels(monkeypatch):
    monkeypatch.setattr(backends, "kernel_library", lambda: None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_values(dtype):
    def functions(x):
        return x.sqrt(), x.rsqrt(), x * x.sigmoid(), x**4, x.float().erf(), x.reshape(-1, 2).amax(1)

    matches_eager(functions, torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1, 2] * 6, dtype=dtype))


def test_layer_norm_of_rows_far_from_zero():
    x = torch.stack([50_000 + torch.arange(4.0), torch.full([4], 1000.1)])
    matches_eager(lambda x: F.layer_norm(x + 1, [4]), x, tolerance=1e-3)


def test_the_training_builds_gradient_kernels_are_used_where_they_apply():
    def functions(x, weight, bias, scale):
        taken = x.softmax(-1), F.layer_norm(x, [3, 5], weight, bias), F.layer_norm(x + 100, [5], weight[0])
        left = x.softmax(1), x[:0].softmax(-1), F.layer_norm(x, [5]), F.layer_norm(x[:0], [5], weight[0])
        return *taken, *left, F.layer_norm(x[..., :1], [1], scale)

    _, backward = matches_eager(functions, leaf(2, 3, 5), leaf(3, 5), leaf(3, 5), leaf(1), used=8, tolerance=2e-4)
    assert (backward["SoftmaxGrad_13"], backward["LayerNormalizationGrad"]) == ((1, 2) if IS_TRAINING_BUILD else (0, 0))


def test_empty_products_and_sums():
    def functions(a, b, vector):
        return a.T @ b, a @ vector, a.sum(-1), a.sum(-2), torch.bmm(a.T[None], b[None])

    matches_eager(functions, leaf(0, 3), leaf(0, 2), leaf(3), used=5)


def test_booleans_cross_in_both_directions():
    matches_eager(lambda x, mask: mask & (x > 0), torch.randn(9), torch.rand(9) < 0.5)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder])
def test_integer_division_by_zero_raises(divide):
    module = running_on_ort(divide, torch.tensor([4, 5]), torch.tensor([2, 1]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        module(torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_a_loss_with_no_label_or_a_wrong_one():
    matches_eager(F.cross_entropy, torch.randn(2, 3), torch.tensor([-100, -100]))
    module = running_on_ort(F.cross_entropy, torch.randn(2, 3), torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="out of bounds"):
        module(torch.randn(2, 3), torch.tensor([0, 3]))
