import pytest
import torch
from native_nodes import each_library, run_node

pytestmark = each_library


def moments(library, x, threads=2):
    epsilon = torch.tensor(1e-5, dtype=torch.float64)
    return run_node(library, "ChannelMoments", [x, epsilon], [torch.float32] * 3, threads)


@pytest.mark.parametrize("shape", [(1, 1), (31, 7), (1009, 37), (67, 128), (300_007, 3)], ids=str)
def test_moments_far_from_zero(library, shape):
    x = torch.randn(shape) + 1000
    variance, mean = torch.var_mean(x.double(), 0, correction=0)
    expected = [mean.float(), (variance + 1e-5).rsqrt().float(), variance.float()]
    torch.testing.assert_close(moments(library, x), expected, rtol=1e-6, atol=0)
    assert all(map(torch.equal, moments(library, x, threads=64), moments(library, x, threads=1)))


def test_a_nan_stays_in_its_channel(library):
    x = torch.randn(50, 19)
    x[7, 17] = torch.nan
    assert [y.isnan().nonzero().item() for y in moments(library, x)] == [17] * 3


def test_the_moments_of_nothing_are_nan(library):
    assert torch.stack(moments(library, torch.ones(0, 3))).isnan().all()
