import pytest
import torch
from native_nodes import each_library, run_node

pytestmark = each_library


def embedding_grad(library, gradient, indices, rows, addend=None):
    return run_node(library, "EmbeddingGrad", [gradient, indices, torch.tensor(rows), addend])[0]


@pytest.mark.parametrize(("lookups", "rows", "width"), [((0,), 3, 5), ((), 1, 1), ((3,), 2, 0), ((7, 131), 521, 67)])
@pytest.mark.parametrize("adds", [False, True])
def test_matches_torch(library, lookups, rows, width, adds):
    torch.manual_seed(0)
    indices, gradient = torch.randint(rows, lookups), torch.randn(*lookups, width)
    expected = torch.zeros(rows, width).index_add_(0, indices.flatten(), gradient.reshape(indices.numel(), width))
    addend = torch.randn(rows, width) if adds else None
    actual = embedding_grad(library, gradient, indices, rows, addend)
    torch.testing.assert_close(actual, expected + addend if adds else expected)


def test_no_duplicate_is_lost(library):
    indices, gradient = torch.arange(100_000) % 4, torch.ones(100_000, 16)
    assert (embedding_grad(library, gradient, indices, 4) == 25_000).all()


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_an_error(library, index):
    with pytest.raises(Exception, match="index out of range"):
        embedding_grad(library, torch.ones(2, 3), torch.tensor([0, index]), 4)


def test_a_gradient_of_the_wrong_shape_is_an_error(library):
    with pytest.raises(Exception, match="a row for each index"):
        embedding_grad(library, torch.ones(3, 3), torch.tensor([0, 1]), 4)
    with pytest.raises(Exception, match="the table's shape"):
        embedding_grad(library, torch.ones(2, 3), torch.tensor([0, 1]), 4, addend=torch.ones(3, 3))
