"""The operators that ORTModule had symbolics of its own for."""

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Pair, step
from graph_kit import Compiled, assert_same, on_ort, outcome
from kernel_use import leaf, matches_eager
from torch import nn

IDS = torch.tensor([[1, 4, 1, 0], [2, 1, 0, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inverse_is_the_contrib_operator(dtype):
    x = (torch.randn(2, 4, 4, dtype=dtype) + 4 * torch.eye(4)).requires_grad_()
    forward, _ = matches_eager(torch.inverse, x, tolerance=1e-5 if dtype == torch.float32 else 1e-12)
    assert forward["Inverse"] == 1


def test_a_singular_matrix_raises_as_in_eager():
    compiled = Compiled(torch.inverse, [torch.eye(2)])
    with pytest.raises(torch.linalg.LinAlgError, match="diagonal element 2 is zero"):
        compiled(torch.tensor([[1.0, 2], [2, 4]]))
    assert compiled.export.ort_nodes and compiled.fallbacks == []


@pytest.mark.parametrize(
    "function",
    [F.gelu, lambda x: F.gelu(x, approximate="tanh"), lambda x: x.triu(1), lambda x: x.tril(-2), torch.triu],
)
def test_gelu_and_triangles(function):
    x = leaf(2, 5, 7)
    assert_same(on_ort(function, x, symbolic=True), outcome(function, [x]))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("scale_grad_by_freq", [False, True])
def test_embedding(padding_idx, scale_grad_by_freq, native):
    def look_up(ids, table):
        return F.embedding(ids, table, padding_idx, scale_grad_by_freq=scale_grad_by_freq)

    inputs = [IDS, leaf(5, 3)]
    assert_same(on_ort(look_up, *inputs, native=native), outcome(look_up, inputs))


class Sparse(nn.Module):
    def __init__(self, use, **settings):
        super().__init__()
        self.table, self.head, self.use = nn.Embedding(5, 3, sparse=True, **settings), nn.Linear(3, 2), use

    def forward(self, ids):
        return self.head(self.use(self.table, ids).tanh())


USES = {
    "once": lambda table, ids: table(ids),
    "twice": lambda table, ids: table(ids) * table(ids.flip(1)),
    "tied": lambda table, ids: table(ids) * table.weight.mean(0),
    "scaled": lambda table, ids: F.embedding(ids, table.weight * 2, table.padding_idx, sparse=True),
}


@pytest.mark.parametrize(
    ("use", "padding_idx"), [("once", None), ("once", 0), ("twice", 0), ("tied", 0), ("scaled", 0)]
)
def test_a_sparse_embedding_gets_eagers_sparse_gradient(use, padding_idx):
    pair = Pair(Sparse(USES[use], padding_idx=padding_idx), strict=True)
    for ids in (IDS, torch.randint(5, (3, 6))):
        (outputs, gradients), expected = step(pair.ort, ids), step(pair.eager, ids)
        assert_same((outputs, gradients), expected)
        assert gradients[0].is_sparse == (use != "tied")
        if gradients[0].is_sparse:  # SparseAdam updates exactly the rows that are listed.
            assert torch.equal(gradients[0].coalesce().indices(), expected[1][0].coalesce().indices())
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())
    assert pair.report.ort_calls >= 4
