"""Integers are compared with positions in the row kernel, and exactly."""

import operator

import pytest
import torch
from kernel_use import matches_eager, needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize("compare", [operator.eq, operator.lt, operator.ge, operator.gt])
def test_numbers_of_any_size(compare):
    numbers = torch.tensor([[0], [3], [-1], [2**24 + 1], [2**32 + 2], [-(2**63)], [2**63 - 1]])
    forward, _ = matches_eager(lambda x: compare(x, torch.arange(5)), numbers, tolerance=0)
    assert forward["FusedRows"] and not {"Equal", "Less", "LessOrEqual"} & set(forward)


def test_large_positions_stay_integers():
    forward, _ = matches_eager(lambda x: x == torch.arange(2**24, 2**24 + 4), torch.tensor([[2**24 + 1]]), tolerance=0)
    assert forward["Equal"] == 1
