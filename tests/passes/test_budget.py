"""`memory_budget` keeps fewer activations and gives the same gradients."""

import pytest
import torch
from capture_kit import Net, Pair, step, wrapped
from tiny_language_models import VOCABULARY, tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_strategy import report


def measured_step(build, *args, **options):
    """The results and gradients of a seeded step, and the bytes of the activations that it saved."""
    torch.manual_seed(0)
    model, saved = wrapped(build(), **options), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        outcome = step(model, *args)
    assert report(model).ort_calls
    given = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *args, *outcome[0])}
    return outcome, sum(size for address, size in saved.items() if address not in given)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 8))

    def forward(self, x):
        return x + super().forward(x)


def blocks(count=4):
    return nn.Sequential(*(Block() for _ in range(count)), nn.Linear(8, 1))


def test_smaller_budgets_keep_less_and_draw_the_same_masks(monkeypatch):
    x = torch.randn(64, 8)
    expected, whole = measured_step(blocks, x)
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", "1")
    for options, least, most in [({}, 0.35, 0.52), ({"memory_budget": 0}, 0.01, 0.2)]:
        outcome, held = measured_step(blocks, x, **options)
        torch.testing.assert_close(outcome, expected)
        assert least < held / whole < most


def test_masks_that_torch_drew_are_kept():
    x = torch.randn(6, 8)
    outcome, _ = measured_step(lambda: blocks(2), x, memory_budget=0, torch_rng=True)
    torch.manual_seed(0)
    torch.testing.assert_close(outcome, step(blocks(2), x))


def test_batch_statistics_are_updated_once():
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU())]
    pair = Pair(nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)), memory_budget=0)
    for rows in (4, 5):
        pair.check(torch.randn(rows, 3, 8, 8))


@pytest.mark.parametrize(
    "between",
    [
        lambda _, x: checkpoint(torch.sin, x.exp(), use_reentrant=False).cos(),
        lambda _, x: x.cos().add_(1).t().sin().t(),
    ],
    ids=["checkpoint", "views"],
)
def test_a_budget_goes_with(between):
    Pair(Net(between), memory_budget=0).check()


@pytest.mark.filterwarnings("ignore:These run in torch")
def test_an_operator_of_the_users_is_not_run_again():
    calls = []

    @torch.library.custom_op("budget_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        return x.clone()

    counted.register_fake(torch.empty_like)
    counted.register_autograd(lambda ctx, grad: grad)
    Pair(Net(lambda _, x: counted(x).sin().exp()), in_torch=["budget_test.counted"], memory_budget=0).check()
    assert len(calls) == 2  # One of them is eager's.


@pytest.mark.slow
def test_twelve_layers_hold_half_at_a_half():
    def build():
        return tiny_model("llama", dropout=0.1, num_hidden_layers=12, hidden_size=64, use_cache=False)

    ids = torch.randint(VOCABULARY, (4, 32))
    (expected, whole), (outcome, held) = (measured_step(build, ids, memory_budget=share) for share in (1, 0.5))
    torch.testing.assert_close(outcome, expected)
    assert 0.4 < held / whole < 0.55
