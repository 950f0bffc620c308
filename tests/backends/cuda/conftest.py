import pytest
from gpu_kit import on_device, recorded_launches

from ort_strategy.backends.cuda.provider import PluginProvider


@pytest.fixture
def device():
    if obstacle := PluginProvider().obstacle():
        pytest.skip(obstacle)
    with on_device() as device:
        yield device


@pytest.fixture
def launches():
    with recorded_launches() as seen:
        yield seen
