import pytest
import torch
from capture_kit import Pair, products_in_torch, step
from kernel_use import leaf, matches_eager, needs_kernels, running_on_ort
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils import _pytree as pytree

pytestmark = needs_kernels

LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **settings: nn.RNN(*sizes, nonlinearity="relu", **settings),
}


class Flat(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *state):
        return tuple(pytree.tree_leaves(self.layer(x, (state if len(state) > 1 else state[0]) if state else None)))


class Packing(Flat):
    def forward(self, x, lengths, state=None):
        output, state = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(output)[0], state


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", LAYERS)
def test_stacked_layers_in_both_directions(kind, three_threads):
    layer = Flat(LAYERS[kind](7, 21, num_layers=2, bidirectional=True, batch_first=True))
    state = [leaf(4, 19, 21) for _ in range(2 if kind == "lstm" else 1)]
    forward, backward = matches_eager(layer, leaf(19, 30, 7), *state, used=1 + len(state), tolerance=1e-4)
    assert forward["Recurrence"] == backward["RecurrenceGradient"] == 4


@pytest.mark.parametrize("shape", [(6, 1, 5), (1, 3, 5), (6, 5)])
def test_without_biases_or_a_state(shape):
    forward, backward = matches_eager(Flat(nn.GRU(5, 3, bias=False)), leaf(*shape))
    assert forward["Recurrence"] == backward["RecurrenceGradient"] == 1


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_packed_sequences_of_any_lengths(kind, three_threads):
    pair = Pair(Packing(LAYERS[kind](5, 40, num_layers=2, bidirectional=True)))
    for batch, length in (24, 30), (9, 11), (3, 17):
        x, lengths = torch.randn(length, batch, 5), torch.randint(1, length + 1, (batch,))
        pair.check(x, lengths)
    assert pair.report.exports == 1
    assert products_in_torch(lambda: step(pair.ort, x, lengths)) == 0
    assert pair.report.arithmetic.on_ort == pair.report.arithmetic.total > 0


def test_packed_sequences_from_a_given_state():
    pair = Pair(Packing(nn.LSTM(5, 8)))
    pair.check(torch.randn(7, 4, 5), torch.tensor([3, 7, 1, 3]), (torch.randn(1, 4, 8), torch.randn(1, 4, 8)))


def test_a_nan_stays_in_its_sequence():
    x = leaf(5, 3, 4)
    x.data[2, 1, 0] = torch.nan
    for kind in ("lstm", "relu"):
        assert matches_eager(Flat(LAYERS[kind](4, 9)), x)[0]["Recurrence"] == 1


def test_the_output_may_be_changed_in_place():
    pair = Pair(nn.GRU(4, 6))
    x = torch.randn(5, 3, 4)
    for model in (pair.ort, pair.eager):
        model(x)[0].relu_().sum().backward()
    torch.testing.assert_close(pair.model.weight_hh_l0.grad, pair.eager.weight_hh_l0.grad)
    assert pair.report.ort_calls >= 2


def test_projections_keep_eagers_results():
    assert not matches_eager(Flat(nn.LSTM(4, 6, proj_size=3)), leaf(3, 2, 4))[0]["Recurrence"]


def test_batch_sizes_that_do_not_fit_the_data_are_an_error():
    layer, data, state = nn.GRU(4, 6), torch.randn(5, 4), torch.zeros(1, 3, 6)
    module = running_on_ort(lambda sizes: layer(PackedSequence(data, sizes), state)[1], torch.tensor([3, 2]))
    with pytest.raises(RuntimeError):
        module(torch.tensor([3, 3]))


def test_under_autocast_backward_does_not_see_a_later_change_to_a_weight():
    pair, x = Pair(nn.GRU(4, 6)), torch.randn(5, 3, 4)
    for model, weights in ((pair.ort, pair.model), (pair.eager, pair.eager)):
        with torch.autocast("cpu"):
            loss = model(x)[0].sum()
        with torch.no_grad():
            weights.weight_hh_l0.mul_(-9)
        loss.backward()
    ours, eagers = pair.model.weight_ih_l0.grad, pair.eager.weight_ih_l0.grad
    assert (ours - eagers).norm() < 0.03 * eagers.norm() and pair.report.ort_calls >= 2
