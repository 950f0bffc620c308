import pytest
import torch
from native_nodes import each_library, run_node

from ort_strategy.runtime.native import usable_libraries

COUNT = 1 << 20


def mask(library, seed, p, count=COUNT, rows=1, threads=2):
    # The row sum makes the kernel keep to the given rows.
    program = "dropout_mask 0 1\nstore %0 1" + "\nrow_sum %0" * (rows > 1)
    inputs = [torch.tensor([rows, count]), torch.tensor(seed)]
    return run_node(library, "FusedRows", inputs, threads=threads, program=program, constants=[p])[0]


def standard_score(events, probability):
    return abs(events.double().mean() - probability) / (probability * (1 - probability) / events.numel()) ** 0.5


@each_library
def test_a_mask_depends_on_the_seed_alone(library):
    reference = mask(usable_libraries()[0], 7, 0.3, count=100_003, threads=1)
    assert torch.equal(mask(library, 7, 0.3, count=100_003), reference)
    assert torch.equal(mask(library, 7, 0.3, count=1021 * 67, rows=1021), reference[: 1021 * 67])


@each_library
def test_the_ends_of_the_range_of_probabilities(library):
    assert mask(library, 1, 0.0).all()
    assert not mask(library, 1, 1.0).any()
    with pytest.raises(Exception, match="between 0 and 1"):
        mask(library, 1, 1.5)


@each_library
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_elements_are_dropped_with_probability_p(library, p):
    kept = mask(library, 3, p).view(1024, 1024)
    assert standard_score(kept, 1 - p) < 4
    # Counts of rows and of columns vary as binomial ones do: neither in clumps nor too evenly.
    for counts in (kept.sum(0), kept.sum(1)):
        assert 0.8 < counts.var() / (1024 * p * (1 - p)) < 1.2


@each_library
def test_elements_are_independent_of_their_neighbours(library):
    kept = mask(library, 0, 0.5)
    for lag in (1, 2, 3, 16, 384, 1 << 11, 1 << 17, (1 << 17) + 1):
        assert standard_score(kept[lag:] == kept[:-lag], 0.5) < 4.5
    patterns = (kept.view(-1, 8) @ 2.0 ** torch.arange(8)).long().bincount(minlength=256)
    chi_square = ((patterns - 512) ** 2 / 512).sum()
    assert abs(chi_square - 255) < 4 * 510**0.5


@each_library
@pytest.mark.parametrize("other", [1, 2, 1 << 32, -(1 << 63)])
def test_similar_seeds_give_unrelated_masks(library, other):
    assert standard_score(mask(library, 0, 0.5) == mask(library, other, 0.5), 0.5) < 4.5
