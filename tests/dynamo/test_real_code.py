"""What the models of real libraries do, each reduced to a few lines."""

import functools
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import pytest
import torch
import torchmetrics
from capture_kit import Net, Pair, products_in_torch, step
from kernel_use import Calls
from torch import nn

from ort_strategy import ORTModule, report


def test_a_module_that_is_made_inside_forward():
    pair = Pair(Net(lambda self, h: h * Scaler().factor))
    pair.check()


class Scaler(torchmetrics.MeanMetric):
    def __init__(self):
        super().__init__()
        self.factor = 3


def test_checks_between_graphs_are_not_exported():
    def checked(self, h):
        assert h.abs().max() <= 1
        assert h.isfinite().all()
        return h.nan_to_num() if h.isnan().any() else h

    pair = Pair(Net(checked))
    pair.check()
    assert pair.report.exports == 2
    assert products_in_torch(lambda: pair.ort(torch.randn(5, 4))) == 0


def test_a_tensor_where_a_size_belongs():
    class Masked(Net):
        def forward(self, x, width):
            return super().forward(x) * (torch.arange(width) < 2)

    Pair(Masked(), strict=True).check(torch.randn(5, 4), torch.tensor(3))


def test_one_export_serves_convolutions_of_any_batch():
    pair = Pair(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh()))
    for batch in (20, 3, 16):
        pair.check(torch.randn(batch, 3, 6, 6))
    assert pair.report.exports == 1


@pytest.mark.parametrize("settings", [{}, {"num_layers": 2, "bidirectional": True, "bias": False}], ids=str)
def test_one_export_serves_an_lstm_of_any_length_after_other_layers(settings):
    width = 4 if settings else 8
    pair = Pair(Net(lambda self, h: self.lstm(h)[0], lstm=nn.LSTM(8, width, batch_first=True, **settings)))
    for length in (5, 6, 11):
        pair.check(torch.randn(7, length, 4))
    assert pair.report.exports == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_recurrent_layers(kind):
    layers = kind(4, 5, num_layers=3, dropout=0.5, batch_first=True, bidirectional=True)
    pair, x, results = Pair(layers, torch_rng=True), torch.randn(2, 3, 4), []
    for model in (pair.ort, pair.eager):
        torch.manual_seed(0)
        results.append(step(model, x))
    torch.testing.assert_close(*results)
    assert pair.report.ort_calls


class WriteOnce(OrderedDict):
    def __setitem__(self, key, value):
        assert key not in self
        super().__setitem__(key, value)


@pytest.mark.parametrize("container", [dict, UserDict, WriteOnce, functools.partial(defaultdict, None)])
def test_what_forward_writes_to_its_arguments_stays_under_inference_mode(container):
    def annotate(batch, history):
        batch["y"] = batch["pair"].x.sin()
        history.append(history[0] + 1)

    wrapped, pair_type = ORTModule(Calls(annotate)), namedtuple("Pair", "x")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            pair = pair_type(x := torch.randn(3))
            batch, history = container(pair=pair), [x]
            wrapped(batch, history)
        assert batch["pair"] is pair and history[0] is x
        torch.testing.assert_close((batch["y"], history[1]), (x.sin(), x + 1))
    assert (report(wrapped).exports, report(wrapped).ort_calls) == (1, 2)


def test_a_layer_that_gets_a_new_hook_on_every_step_is_left_in_torch():
    pair = Pair(Net())
    for _ in range(6):
        for model in pair:
            model.first.register_forward_hook(lambda module, inputs, y: y * 1.1)
        pair.check()
    assert pair.report.exports == 3
    assert [each.reason for each in pair.report.fallbacks] == ["its hooks keep changing"]


def test_a_cause_names_the_argument_that_was_none():
    class Shifted(Net):
        def forward(self, x, shift=None):
            return super().forward(x if shift is None else x + shift)

    pair = Pair(Shifted())
    for shift in (None, torch.ones(4)):
        pair.check(torch.randn(5, 4), shift=shift)
    assert pair.report.graphs[1].cause == "shift is no longer None"
