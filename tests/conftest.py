"""What holds for every test."""

import tempfile
import uuid
from pathlib import Path

import pytest
import torch

from ort_strategy.runtime.native import bfloat16_level

_VARIABLE = "ORT_STRATEGY_CACHE_DIR"


@pytest.fixture(scope="session", autouse=True)
def _caches():
    """No test reads or writes the user's disk cache, and nor does a fixture that several share."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv(_VARIABLE, str(Path(folder, "shared")))
        yield Path(folder)


@pytest.fixture(autouse=True)
def _own_bfloat16_kernels(monkeypatch):
    """Tests assert that ORT did the work, and a CPU with matrix units would leave it to torch. Some force that way."""
    if bfloat16_level() == 2:
        monkeypatch.setenv("ORT_STRATEGY_BFLOAT16", "native")


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers whatever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_dir(_caches, monkeypatch):
    """The test's own disk cache, which does not exist until something is stored."""
    folder = _caches / uuid.uuid4().hex
    monkeypatch.setenv(_VARIABLE, str(folder))
    return folder


@pytest.fixture
def plugin_provider():
    """Skips a test where the CUDA back end's provider cannot be loaded."""
    from ort_strategy.backends.cuda import PluginProvider  # Late, since the tests of kernels need no compiler.

    if obstacle := PluginProvider().obstacle():
        pytest.skip(obstacle)


@pytest.fixture
def pretend_gpu(plugin_provider):
    import simulator

    with simulator.pretend_device():
        yield
