"""What docs/operators.md lets a symbolic use. test_format_1.py trains with a gradient and a bridge."""

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, assert_on_ort, wrapped

from ort_strategy import UnsupportedError, register_symbolic, report, symbolic_override, unregister_symbolic


def everything(x):
    """One result for each row of the page's table."""
    return [
        F.celu(x, alpha=0.5) * 2,
        x.inverse(),
        x.topk(2).values,
        torch.where(x < 0, 0, x * x + 1) @ x.exp() + x.sum(-1, keepdim=True),
        x.reshape(2, 8).permute(1, 0).narrow(0, 1, 1).expand(3, 2),
        (x < 0).float() * torch.arange(4.0),
        x.erf() + 1,
    ]


def everything_in_onnx(g, x):
    top = (x.shape[0], 2)
    return [
        g.op("Mul", g.op("Celu", x, alpha=0.5), 2),
        g.op("com.microsoft::Inverse", x),
        g.ops("TopK", x, [2], results=[(x.dtype, top), (torch.int64, top)])[0],
        g.where(x < 0, 0, x * x + 1) @ x.exp() + x.sum([-1]),
        x.reshape([2, 8]).permute([1, 0]).narrow(0, 1, 1).expand([3, 2]),
        (x < 0).to(torch.float32) * g.constant(torch.arange(4.0)),
        g.op("Erf", x, shape=x.shape) + 1,
    ]


@torch.library.custom_op("released::everything", mutates_args=())
def operator(x: torch.Tensor) -> list[torch.Tensor]:
    return [result.contiguous() for result in everything(x)]


operator.register_fake(lambda x: [result.contiguous() for result in everything(x)])


class Everything(torch.nn.Module):
    def forward(self, x):
        return operator(x)


@pytest.fixture
def x():
    yield torch.randn(4, 4) + 4 * torch.eye(4)
    unregister_symbolic("released::everything")


def test_the_builder_offers_what_the_page_lists(x):
    register_symbolic(torch.ops.released.everything)(everything_in_onnx)
    model = wrapped(Everything())
    torch.testing.assert_close(model(x), everything(x))
    assert_on_ort(model)


@pytest.mark.filterwarnings("ignore")
def test_a_symbolic_may_refuse(x):
    @register_symbolic(torch.ops.released.everything.default)
    def refuse(g, x):
        raise UnsupportedError("not these sizes")

    model = wrapped(Everything())
    torch.testing.assert_close(model(x), everything(x))
    assert [fallback.reason for fallback in report(model).fallbacks] == ["not these sizes"]


@symbolic_override(lambda g, x, alpha: g.op("Celu", x, alpha=alpha))
def celu(x, *, alpha):
    return x.clamp(min=0) + (alpha * (x / alpha).expm1()).clamp(max=0)


def test_the_pages_subgraph_trains(tmp_path):
    Pair(Net(lambda self, hidden: celu(hidden, alpha=0.5)), save_onnx=tmp_path).check()
    assert any(b"Celu" in file.read_bytes() for file in tmp_path.glob("*_forward*.onnx"))
