"""The shortcuts of tracing change no graph, and leave torch as it was."""

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair
from torch.fx.experimental.sym_node import SymNode

from ort_strategy.torch_compat.patches import speedups


def folded(_, hidden):
    rows = hidden.shape[0]
    hidden = hidden.view(rows, 2, 1, 4).cumsum(1).view(-1, 4).sin().view(rows, 8)
    return torch.cat([hidden[: rows // 2].flip(0), hidden.t().reshape(-1, 8)[rows // 2 :] * (rows % 3)])


def normalised(_, hidden):
    image = (hidden[:, :, None, None] * hidden.view(-1, 1, 2, 4)).sin()
    last = image.contiguous(memory_format=torch.channels_last)
    weight, bias = hidden[:2]
    norms = F.group_norm(image, 2), F.group_norm(last, 4, weight, bias), F.group_norm(image.transpose(2, 3), 2, bias).mT
    return sum((x * image).mean((2, 3)) for x in (*norms, F.group_norm(image.detach(), 1, weight)))


@pytest.mark.parametrize("between", [folded, normalised])
def test_the_models_are_the_same_without_them(between, tmp_path, monkeypatch):
    def models(name):
        pair = Pair(Net(between), save_onnx=tmp_path / name, cache_dir=tmp_path / f"{name}_cache")
        for rows in (11, 14):
            pair.check(torch.randn(rows, 4))
        return pair.report.exports, sorted(file.read_bytes() for file in (tmp_path / name).glob("*.onnx"))

    methods = dict(vars(SymNode))
    quick = models("quick")
    assert vars(SymNode) == methods
    monkeypatch.setattr(speedups, "_SPEEDUPS", ())
    assert quick[1] and models("plain") == quick
