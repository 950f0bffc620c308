from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_use import leaf, matches_eager, needs_kernels, run_on_ort
from torch.utils.checkpoint import checkpoint

pytestmark = needs_kernels

attend = F.scaled_dot_product_attention


def fused(counts):
    forward, backward = counts
    return forward["Attention"] == backward["AttentionGradient"] == 1


def test_heads_are_split_and_merged_without_a_copy():
    def function(query, key, value):
        heads = (x.unflatten(-1, (-1, 8)).transpose(1, 2) for x in (query, key, value))
        return attend(*heads, is_causal=True, enable_gqa=True).transpose(1, 2).reshape(query.shape)

    counts = matches_eager(function, leaf(2, 9, 32), leaf(2, 9, 16), leaf(2, 9, 16))
    assert counts == [{"Attention": 1}, {"AttentionGradient": 1}]


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6), (2, 1, 1, 7)],
        [(2, 3, 5, 4), (2, 1, 7, 4), (2, 1, 7, 4), (5, 7)],
        [(3, 5, 4), (3, 7, 4), (3, 7, 4), (3, 5, 7)],
    ],
    ids=["own value size", "broadcast key head", "no heads"],
)
def test_shapes_and_masks(shapes):
    mask = torch.rand(shapes[-1]) < 0.5
    mask[0] = False
    assert fused(matches_eager(partial(attend, scale=0.7), *(leaf(*shape) for shape in shapes[:3]), mask))


def test_through_multihead_attention():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    assert fused(matches_eager(layer, leaf(2, 5, 8), None, padding))


def test_under_autocast():
    def function(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return attend(*inputs)

    assert fused(matches_eager(function, *(leaf(2, 2, 5, 8) for _ in range(3)), torch.randn(5, 5), tolerance=2e-2))


@pytest.mark.parametrize("call", [attend, partial(checkpoint, attend, use_reentrant=False)], ids=["kept", "recomputed"])
def test_backward_uses_the_dropout_mask_of_forward(call):
    query, key, identity = leaf(2, 2, 24, 4), leaf(2, 2, 24, 4), torch.eye(24).repeat(2, 2, 1, 1).requires_grad_()
    actual, *counts = run_on_ort(lambda *inputs: call(*inputs, None, 0.25), query, key, identity)
    kept = actual[0] != 0
    assert fused(counts) and kept.float().mean() == pytest.approx(0.75, abs=0.04)

    expected = run_on_ort(lambda q, k, v: ((q @ k.mT / 2).softmax(-1) * kept / 0.75) @ v, query, key, identity)[0]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "inputs", "options"),
    [
        (attend, lambda: [leaf(2, 2, 5, 4, dtype=torch.float64) for _ in range(3)], {"tolerance": 1e-12}),
        (attend, lambda: [*(leaf(2, 2, 5, 4) for _ in range(3)), leaf(5, 5)], {}),
        (attend, lambda: [leaf(2, 2, 5, 4), leaf(1, 2, 5, 4), leaf(1, 2, 5, 4)], {}),
        (partial(attend, dropout_p=0.5), lambda: [leaf(2, 2, 5, 4) for _ in range(3)], {"torch_rng": True}),
    ],
    ids=["float64", "trained mask", "broadcast batch", "torch's dropout"],
)
def test_what_the_kernel_cannot_take_is_still_right(function, inputs, options):
    assert "Attention" not in matches_eager(function, *inputs(), **options)[0]
