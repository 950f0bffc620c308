"""The shortcuts of tracing change no graph, and leave torch as it was."""

import torch
from capture_kit import Net, Pair
from torch.fx.experimental.sym_node import SymNode

from ort_strategy.torch_compat.patches import speedups


def folded(_, hidden):
    rows = hidden.shape[0]
    hidden = hidden.view(rows, 2, 1, 4).cumsum(1).view(-1, 4).sin().view(rows, 8)
    return torch.cat([hidden[: rows // 2].flip(0), hidden.t().reshape(-1, 8)[rows // 2 :] * (rows % 3)])


def test_the_models_are_the_same_without_them(tmp_path, monkeypatch):
    def models(name):
        pair = Pair(Net(folded), save_onnx=tmp_path / name, cache_dir=tmp_path / f"{name}_cache")
        for rows in (11, 14):
            pair.check(torch.randn(rows, 4))
        return pair.report.exports, sorted(file.read_bytes() for file in (tmp_path / name).glob("*.onnx"))

    methods = dict(vars(SymNode))
    quick = models("quick")
    assert vars(SymNode) == methods
    monkeypatch.setattr(speedups, "_SPEEDUPS", ())
    assert quick[1] and models("plain") == quick
