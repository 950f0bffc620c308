"""A checkpointed function that sets attributes outside itself."""

import pytest
import torch
from capture_kit import Net, Pair
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.parametrize("reentrant", [False, True])


def checkpointed(function, reentrant, **attributes):
    def between(self, hidden):
        return checkpoint(lambda x: function(self, x), hidden, use_reentrant=reentrant)

    return Pair(Net(between, **attributes))


def test_an_attribute_that_is_put_back_leaves_the_graph_whole(reentrant):
    def lend(self, x):
        self.lent = {"factor": x.cos()}
        try:
            return x * self.lent["factor"]
        finally:
            self.lent = None

    pair = checkpointed(lend, reentrant, lent=None)
    pair.check()
    pair.check()
    assert pair.model.lent is None
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())


@pytest.mark.parametrize("before", [{}, {"kept": None}, {"kept": torch.zeros(5, 8)}], ids=["new", "none", "tensor"])
def test_an_attribute_that_stays_gets_eagers_value(reentrant, before):
    def keep(self, x):
        try:
            self.kept = x.detach().cos()
        except AttributeError:
            return x
        return x.sin()

    pair = checkpointed(keep, reentrant, **before)
    for _ in range(2):
        pair.check()
        torch.testing.assert_close(pair.model.kept, pair.eager.kept)


def test_a_variable_of_an_enclosing_function_gets_eagers_value(reentrant):
    def keep(self, x):
        nonlocal kept
        kept = x.detach().cos()
        return x.sin()

    pair, x, results = checkpointed(keep, reentrant), torch.randn(5, 4), []
    for model in (pair.ort, pair.eager):
        kept = None
        model(x)
        results.append(kept)
    torch.testing.assert_close(*results)
    assert pair.report.ort_calls
