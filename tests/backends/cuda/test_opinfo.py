"""Results and gradients on PyTorch's OpInfo samples are eager's, on a GPU."""

import pytest

pytest.importorskip("expecttest", reason="torch's OpInfo samples need it")

import torch
from gpu_kit import HAS_GPU
from graph_kit import fresh
from opinfo_kit import OPERATORS, VARIANTS, check, samples

CASES = [
    f"{name}-{kind}"
    for kind in ("symbolic", "bfloat16")
    for name, op in OPERATORS.items()
    if VARIANTS[kind].suits(op) and VARIANTS[kind].dtype in op.supported_dtypes("cuda")
]


def moved(leaf, device):
    if isinstance(leaf, torch.Tensor):
        return fresh(leaf.detach().to(device).requires_grad_(leaf.requires_grad))
    return device if isinstance(leaf, str) and leaf == "cpu" else leaf


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_operator(device, case):
    name, kind = case.rsplit("-", 1)
    for sample in samples(OPERATORS[name], VARIANTS[kind]):
        sample.leaves = [moved(leaf, device) for leaf in sample.leaves]
        print(sample)
        check(sample, VARIANTS[kind])
