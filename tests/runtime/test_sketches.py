"""A sketch is small, and still shows how far two tensors lie apart."""

import math

import pytest
import torch

from ort_strategy.runtime.sketches import Sketch


def size(x):
    return float(x.abs().double().square().mean().sqrt())


def one_element(x):
    return torch.zeros_like(x).put_(torch.tensor([x.numel() - 2]), x.new_ones(1))


def one_column(x):
    return torch.zeros_like(x).index_fill_(1, torch.tensor([5]), 1)


@pytest.mark.parametrize("error_of", [torch.randn_like, torch.ones_like, one_element, one_column])
@pytest.mark.parametrize("shape", [(3, 7), (512, 512), (4200, 1024)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_it_keeps_sizes_and_distances(error_of, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    error, sketch = error_of(x), Sketch.of(x)
    assert sketch.numbers.numel() < 5000 and sketch.size == pytest.approx(size(x))
    assert sketch.distance(Sketch.of(x + error)) == pytest.approx(size(error), rel=0.1)


def test_it_is_the_same_however_a_tensor_is_stored():
    x = torch.randn(300, 70).relu().bfloat16()
    for other in (x.t().contiguous().t(), x.float(), x.to_sparse()):
        assert Sketch.of(x).distance(Sketch.of(other)) == 0


def test_it_shows_what_is_not_finite_apart_and_where_that_is():
    mask = torch.full((300, 300), -math.inf).triu(1) + 2
    sketch = Sketch.of(mask)
    assert sketch.size == pytest.approx(size(mask.nan_to_num(0, 0, 0)))
    assert torch.equal(sketch.non_finite, Sketch.of(mask * 3).non_finite)
    for other in (mask.t(), -mask, mask * 0):
        assert not torch.equal(sketch.non_finite, Sketch.of(other).non_finite)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_of_integers_it_gives_the_share_that_differs(dtype):
    x = torch.zeros(1000, 128, dtype=dtype)
    differing = x.index_fill(1, torch.arange(1, 128, 4), 1)
    assert Sketch.of(x).distance(Sketch.of(differing)) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_an_empty_tensor_has_one(dtype):
    sketch = Sketch.of(torch.empty(0, 3, dtype=dtype))
    assert sketch.distance(sketch) == sketch.size == 0
