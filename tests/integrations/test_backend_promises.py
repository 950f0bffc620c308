"""What docs/accelerate.md says of callers that hand over only a backend, where no other test shows it."""

import pytest
import torch
from accelerate.utils import compile_regions
from capture_kit import Net, Pair, compiled, products_in_torch, step, wrapped
from lightning_kit import seeded
from tiny_language_models import tiny_model
from torch import nn

from ort_strategy import report


@pytest.mark.parametrize(("wrap", "exports"), [(wrapped, 1), (compiled, 2)])
def test_a_new_batch_size(wrap, exports):
    pair = Pair(Net(), wrap)
    for size in (5, 6, 7):
        pair.check(torch.randn(size, 4))
    assert pair.report.exports == exports


def test_an_lstm_runs_between_two_graphs():
    pair = Pair(Net(lambda self, hidden: self.lstm(hidden)[0], lstm=nn.LSTM(8, 8)), compiled)
    pair.check()
    assert pair.report.exports == 2


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x


@pytest.mark.parametrize(("wrap", "on_ort"), [(wrapped, True), (compiled, False)])
def test_a_graph_break_in_a_loop(wrap, on_ort):
    pair, x = Pair(Looping(), wrap), torch.randn(5, 4)
    torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x))
    assert (products_in_torch(lambda: pair.ort(x)) == 0) == on_ort


@pytest.mark.parametrize("regional", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generate(regional):
    model = seeded(lambda: tiny_model("gpt2", num_hidden_layers=2)).eval()
    arguments = {"input_ids": torch.randint(2, 50, (2, 4)), "max_new_tokens": 4}
    expected = model.generate(**arguments)
    torch.compiler.reset()
    model = (compile_regions if regional else torch.compile)(model, backend="onnxrt")
    assert model.generate(**arguments).equal(expected)
    assert (report(model).exports > 0) == regional
