import pytest
import torch
from gpu_kit import HAS_GPU, recorded_launches


@pytest.fixture
def device(request):
    """Where to put tensors: a GPU if there is one, and otherwise the pretend device."""
    request.getfixturevalue("plugin_provider" if HAS_GPU else "pretend_gpu")
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def launches():
    with recorded_launches() as seen:
        yield seen
