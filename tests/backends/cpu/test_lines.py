"""Operators that work along one axis reach their kernels."""

import pytest
import torch
import torch.nn.functional as F
from kernel_use import leaf, matches_eager, needs_kernels, running_on_ort

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (lambda x, index: x.gather(1, index), "GatherAlong", "ScatterAlong"),
        (lambda x, index: x.scatter_add(1, index, x[:, :3] * 2), "ScatterAlong", "GatherAlong"),
        (lambda x, index: x.index_select(1, index[0]), "GatherAlong", "ScatterAlong"),
        (lambda x, index: x.take(-index), "Gather", "ScatterAlong"),
        (lambda x, index: F.nll_loss(x, index[:, 0]), "GatherAlong", "ScatterAlong"),
        (lambda x, index: x.min(0)[0], "FindAlong", "ScatterAlong"),
        (lambda x, index: x.double().sum(0), "DoubleSumAlong", None),
        (lambda x, index: (index - 3).sum(1), "IntegerSumAlong", None),
        (lambda x, index: (index - 3) // 2 + index % (index - 9), "IntegerDivision", None),
    ],
)
def test_results_and_kernels(function, forward, backward):
    counts = matches_eager(function, leaf(5, 7), torch.randint(7, (5, 3)))
    assert counts[0][forward] and (backward is None or counts[1][backward])


def test_a_negative_position_is_eagers_error():
    module = running_on_ort(lambda x, index: x.gather(1, index), leaf(2, 3), torch.tensor([[0, 1], [2, 2]]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        module(leaf(2, 3), torch.tensor([[0, 1], [-1, 2]]))


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("mode", "shape", "target"),
    [
        ("bilinear", (2, 3, 5, 6), {"scale_factor": (1.1, 2.5)}),
        ("bicubic", (2, 3, 5, 6), {"size": (9, 4)}),
        ("trilinear", (2, 2, 3, 4, 5), {"size": (1, 4, 8)}),
    ],
)
def test_resizing_takes_one_axis_at_a_time(mode, shape, target, corners):
    forward, _ = matches_eager(lambda x: F.interpolate(x, mode=mode, align_corners=corners, **target), leaf(*shape))
    assert forward["Gather"] + forward["GatherAlong"] <= (len(shape) - 2) * (4 if mode == "bicubic" else 2)


def test_exp_and_softmax_of_float64_have_kernels():
    x = leaf(5, 7, dtype=torch.float64)
    forward, backward = matches_eager(lambda x: x.T.exp().softmax(-1).softmax(0), x, tolerance=1e-13)
    assert forward["DoubleExp"] == forward["DoubleSoftmax"] == backward["DoubleSoftmaxGradient"] == 1
