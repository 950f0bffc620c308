"""Random graphs of primitives on the native kernels."""

import pytest
import torch
from kernel_use import needs_kernels
from random_graphs import check_random_graph

from ort_strategy.backends import backend_for


@needs_kernels
@pytest.mark.parametrize("seed", range(100))
def test_fusion_keeps_every_value(seed):
    check_random_graph(seed, backend_for(torch.device("cpu")))
