"""An index that is expanded over the features, as graph networks have, moves whole rows."""

import pytest
import torch
from kernel_use import leaf, matches_eager, needs_kernels, running_on_ort

INDEX = torch.tensor([3, 0, 0, 2, 3, 3])


def expanded(index, like):
    return index.view(-1, 1, 1).expand(-1, *like.shape[1:])


@needs_kernels
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_scattering(reduce, include_self):
    def scatter(x, rows, index):
        return (x * 2).scatter_reduce(0, expanded(index, x), rows, reduce, include_self=include_self)

    for counts in matches_eager(scatter, leaf(5, 2, 3), leaf(6, 2, 3), INDEX):
        assert not counts["ScatterElements"] and not counts["GatherElements"]


@needs_kernels
def test_gathering():
    forward, backward = matches_eager(lambda x, index: x.gather(0, expanded(index, x)), leaf(5, 2, 3), INDEX)
    assert (forward["Gather"], backward["EmbeddingGrad"]) == (1, 1)


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_index_out_of_range_is_eagers_error(wrong):
    module = running_on_ort(lambda x, index: x.scatter_add(0, expanded(index, x), x), x := leaf(5, 2, 3), INDEX[:5])
    with pytest.raises(RuntimeError, match="out of bounds"):
        module(x, torch.full([5], wrong))


@needs_kernels
def test_rows_that_are_gathered_only_to_be_summed_are_read_in_place():
    def messages(x, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, x[senders])

    x, senders, receivers = leaf(9, 5), torch.randint(-9, 9, (40,)), torch.randint(9, (40,))
    for operators in matches_eager(messages, x, senders, receivers):
        assert operators["EmbeddingGrad"] == 1 and not operators["Gather"]
    with pytest.raises(IndexError):
        running_on_ort(messages, x, senders, receivers)(x, senders + 9, receivers)
