"""Dropout follows torch's generator."""

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, step
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_strategy import ORTModule, report


class TwoMasks(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3), F.dropout(x, 0.3)


def test_masks_depend_on_the_generators_state_alone():
    model, x = ORTModule(TwoMasks()), torch.ones(200, 300, requires_grad=True)
    torch.manual_seed(1)
    exporting_step = model(x)
    state = torch.get_rng_state()
    next_step = model(x)
    torch.manual_seed(1)
    torch.testing.assert_close(model(x), exporting_step, rtol=0, atol=0)
    torch.set_rng_state(state)
    torch.testing.assert_close(model(x), next_step, rtol=0, atol=0)

    kept = torch.stack([*exporting_step, *next_step]).flatten(1).ne(0).double()
    deviation = kept.shape[1] ** -0.5
    assert (kept.mean(1) - 0.7).abs().max() < 4 * 0.46 * deviation
    assert (kept.corrcoef() - torch.eye(4)).abs().max() < 4 * deviation

    exporting_step[0].sum().backward()
    torch.testing.assert_close(x.grad, exporting_step[0])
    assert report(model).ort_calls


def test_a_graph_without_backward_draws_the_same_masks():
    model, x = ORTModule(TwoMasks()), torch.ones(20, 30, requires_grad=True)
    torch.manual_seed(1)
    expected = model(x)
    torch.manual_seed(1)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0)
    assert report(model).ort_calls == 2


def test_dropout_that_is_off_returns_its_very_input():
    def between(self, hidden):
        hidden = hidden * 2
        F.dropout(hidden, 0.0).add_(1)
        F.dropout(hidden, 0.5, training=False).mul_(3)
        return hidden

    Pair(Net(between)).check()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_uses_forwards_masks(reentrant):
    def block(hidden):
        return F.dropout(F.dropout(hidden).sin()).square()

    plain, recomputed = (
        Net(lambda self, h: block(h)),
        Net(lambda self, h: checkpoint(block, h, use_reentrant=reentrant)),
    )
    recomputed.load_state_dict(plain.state_dict())
    x, results = torch.randn(50, 4), []
    for model in map(ORTModule, (plain, recomputed)):
        torch.manual_seed(0)
        results.append(step(model, x))
        assert (report(model).exports, report(model).ort_calls) == (1, 2)
    torch.testing.assert_close(*results)


def test_torch_rng_gives_eagers_very_masks():
    def between(self, hidden):
        heads = F.dropout(hidden.t(), 0.2).t().reshape(2, 1, -1, 8)
        return F.dropout(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3), 0.4)

    pair, x, results = Pair(Net(between), torch_rng=True, strict=True), torch.randn(20, 4), []
    for model in (pair.ort, pair.eager):
        torch.manual_seed(0)
        results.append((step(model, x), torch.rand(1)))
    torch.testing.assert_close(*results)
    assert pair.report.ort_calls
