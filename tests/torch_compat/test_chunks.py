"""A loss that goes through its rows and its vocabulary in chunks, with one buffer, as TRL's does."""

import pytest
import torch
from capture_kit import Net, Pair, products_in_torch, step
from kernel_use import Calls

from ort_strategy import ORTModule, report

ROWS, COLUMNS = 8, 5


class ChunkedSum(torch.autograd.Function):
    """The sum of each row of `exp(x @ weight.T)`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        total = x.new_zeros(len(x))
        for rows, _, tile in ChunkedSum.tiles(x, weight):
            total[rows] += tile.exp().sum(1)
        return total, None

    @staticmethod
    def backward(ctx, grad, _):
        x, weight = ctx.saved_tensors
        result = torch.zeros_like(x)
        for rows, part, tile in ChunkedSum.tiles(x, weight):
            result[rows].addmm_(tile.exp() * grad[rows, None] * (grad.stride(0) >= 0), part)
        return result, None

    @staticmethod
    def tiles(x, weight):
        buffer = x.new_empty(ROWS, COLUMNS)
        for first in range(0, len(x), ROWS):
            rows = slice(first, min(first + ROWS, len(x)))
            for part in weight.split(COLUMNS):
                yield rows, part, torch.mm(x[rows], part.t(), out=buffer[: rows.stop - first, : len(part)])


def test_lengths_with_equally_many_chunks_share_a_graph():
    pair = Pair(Net(lambda self, h: h * ChunkedSum.apply(h, self.table)[0][:, None], table=torch.randn(7, 8) / 9))
    for rows in (11, 13, 14):
        pair.check(torch.randn(rows, 4))
    assert pair.report.exports == 1
    pair.check(x := torch.randn(19, 4))
    assert products_in_torch(lambda: step(pair.ort, x)) == 0 and not pair.report.graph_breaks


def test_a_range_has_eagers_items_at_every_length():
    module = ORTModule(Calls(lambda x: x + sum(10**i * item for i, item in enumerate(range(3, len(x), 4)))))
    for length in (9, 2, 3, 4, 7, 8, 11, 12):
        assert module(torch.zeros(length)).equal(module.module(torch.zeros(length)))
    assert report(module).ort_calls == 8


def test_a_result_that_needs_a_gradient_cannot_be_written_to_a_slice():
    with pytest.raises(RuntimeError, match="out="):
        ORTModule(Net(lambda self, h: torch.mul(h, 2, out=torch.empty(5, 9)[:, :8])))(torch.randn(5, 4))
