"""The longest length of a batch is an input of the graph, and no graph break."""

import copy

import pytest
import torch
from capture_kit import step
from torch import nn

from ort_strategy import ORTModule, report

BATCHES = [[3, 5, 2], [7, 2, 6], [4, 4, 3], [1, 1, 0], [0, 0, 0], [8, 1, 2]]


class Masked(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.last, self.use = nn.Linear(4, 4), nn.Linear(4, 4), use

    def forward(self, x, lengths):
        return self.last(self.use(self.first(x), lengths))


def agrees(model, batches=BATCHES):
    wrapped = ORTModule(copy.deepcopy(model))
    for lengths in batches:
        x = torch.randn(3, 9, 4)
        expected, actual = (step(each, x, torch.tensor(lengths)) for each in (model, wrapped))
        torch.testing.assert_close(actual, expected, equal_nan=True)
    assert report(wrapped).arithmetic.outside == 0 < report(wrapped).ort_calls
    return report(wrapped)


def masked(h, lengths):
    mask = torch.arange(torch.max(lengths)) < lengths[:, None]
    return h[:, : mask.shape[1]] * mask[..., None]


@pytest.mark.parametrize(
    "use",
    [
        masked,
        lambda h, lengths: h[:, : int(lengths.max())],
        lambda h, lengths: h * lengths.max().item(),
        lambda h, lengths: h[:, :1].expand(-1, lengths.max(), -1) + torch.ones((lengths.max(), 4)),
    ],
    ids=["arange", "slice", "number", "sizes"],
)
def test_one_graph_serves_all_lengths(use):
    found = agrees(Masked(use), BATCHES[:3])
    assert found.exports == 1 and not found.graph_breaks
    agrees(Masked(use))


def test_a_branch_on_it_is_guarded_also_in_a_cached_call():
    for batches in (BATCHES, BATCHES[1:] + BATCHES[:1]):
        found = agrees(Masked(branching), batches)
        assert found.exports == 2 and not found.graph_breaks
    assert all(graph.cached for graph in found.graphs)
    assert found.graphs[1].cause == "6 <= lengths.max() no longer holds"


def branching(h, lengths):
    return h.sin() if int(lengths.max()) > 5 else h.cos()


def shortened(h, lengths):
    lengths[:2].add_(1)
    return h * int(lengths.max())


def raised(h, lengths):
    longest = same = lengths.max()
    longest += 1
    return h * int(same)


def after(change):
    return lambda h, lengths: (change(lengths), h * int(lengths.max()))[1]


@pytest.mark.parametrize(
    "use",
    [
        shortened,
        raised,
        lambda h, lengths: h * int((lengths + 1).max()),
        after(lambda lengths: lengths.data.clamp_(max=4)),
        after(lambda lengths: setattr(lengths, "data", lengths + 1)),
        after(lambda lengths: torch._foreach_add_([lengths], 1)),
    ],
)
def test_lengths_that_the_call_has_changed_are_read_after_the_change(use):
    assert agrees(Masked(use), BATCHES[:3]).graph_breaks


def test_each_of_like_blocks_reads_its_own():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Masked(branching) for _ in range(4))

        def forward(self, x, each):
            for block, lengths in zip(self.blocks, each, strict=True):
                x = block(x, lengths)
            return x

    model, x = Stack(), torch.randn(3, 4)
    wrapped, each = ORTModule(copy.deepcopy(model)), [torch.tensor([1, longest]) for longest in (2, 3, 4, 9)]
    torch.testing.assert_close(step(wrapped, x, each), step(model, x, each))
    assert report(wrapped).exports == 1 and not report(wrapped).graph_breaks


def test_a_loop_over_it_does_not_export_the_model_for_each_length():
    def weighted(h, lengths):
        return h * sum(range(int(lengths.max())))

    assert agrees(Masked(weighted), [[1, longest, 1] for longest in range(2, 8)]).exports <= 3
