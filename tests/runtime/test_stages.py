"""A large graph hands on its gradients while its backward is still running."""

import sys

import pytest
import torch
from eager_kit import assert_as_eager, error_of
from torch import nn

from ort_strategy import ORTModule
from ort_strategy.backends import CudaBackend, OnnxBackend
from ort_strategy.passes import scheduling
from ort_strategy.runtime.session import Session


@pytest.fixture(autouse=True, params=["cpu", "the GPU's provider"])
def _fine_stages(request, monkeypatch):
    for backend in (OnnxBackend, CudaBackend):
        monkeypatch.setattr(backend, "least_stage_bytes", 100)
    monkeypatch.setattr(scheduling, "_SPENT_ACTIVATIONS_PER_SESSION", 1)
    if request.param != "cpu":
        request.getfixturevalue("pretend_gpu")


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.spare = nn.ModuleList(nn.Linear(6, 6) for _ in range(4)), nn.Linear(6, 6)

    def forward(self, x):
        hidden = x
        for layer in (*self.layers, self.layers[1]):
            hidden = layer(hidden).tanh()
        return hidden, self.spare(x)


def rows():
    return torch.randn(3, 6, requires_grad=True)


def test_gradients_arrive_between_sessions_and_are_not_copied(monkeypatch):
    model, events, run, addresses = Deep(), [], Session.run, {}
    wrapped = ORTModule(model)
    monkeypatch.setattr(Session, "run", lambda *args: events.append("session") or run(*args))
    for name, weight in model.named_parameters():
        weight.register_hook(lambda x, name=name: events.append(name) or addresses.update({name: x.data_ptr()}))
    for _ in range(2):  # On a GPU, the first call hands on nothing until it has been compared with torch.
        events.clear()
        model.zero_grad()
        wrapped(rows())[0].sum().backward()
        assert all(model.get_parameter(name).grad.data_ptr() == address for name, address in addresses.items())
    assert "session" in events[events.index("layers.3.weight") : events.index("layers.0.weight")]
    assert "spare.weight" not in events and model.spare.weight.grad is None


def accumulating(model):
    for head in (0, 0, 1):
        model(rows())[head].sum().backward()


def updating_in_backward(model):
    def update(weight):
        weight.data.add_(weight.grad.sign())

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    model(x := rows())[0].sum().backward()
    return x.grad


def some_gradients(model):
    loss = model(x := rows())[0].sum()
    found = [torch.autograd.grad(loss, each, retain_graph=True) for each in (model.layers[3].weight, x)]
    loss.backward()
    return found, error_of(loss.backward)


def two_calls_and_two_heads(model):
    first, second = model(rows()), model(rows())
    (first[0] * second[0]).sum().backward()
    first[1].sum().backward()


def second_derivatives(model):
    (slope,) = torch.autograd.grad(model(x := rows())[0].sum(), x, create_graph=True)
    slope.square().sum().backward()


def a_changed_weight(model):
    loss = model(rows())[0].sum()
    with torch.no_grad():
        model.layers[1].weight.add_(1)
    error = error_of(loss.backward)
    model.zero_grad()
    return error


@pytest.mark.parametrize(
    "script",
    [accumulating, updating_in_backward, some_gradients, two_calls_and_two_heads, second_derivatives, a_changed_weight],
)
def test_autograd_works_as_in_eager(script):
    assert_as_eager(Deep, script)


def test_ddp_reduces_a_bucket_while_backward_goes_on(monkeypatch):
    def reduce(_, bucket):
        events.append("bucket")
        # One rank has nothing to add. And a Python callback on gloo's thread can deadlock with the group's destructor.
        reduced = torch.futures.Future()
        reduced.set_result(bucket.buffer())
        return reduced

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        events, run = [], Session.run
        layers = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(6, 6), nn.Tanh())))
        model = nn.parallel.DistributedDataParallel(ORTModule(layers), bucket_cap_mb=1e-4)
        model.register_comm_hook(None, reduce)
        monkeypatch.setattr(Session, "run", lambda *args: events.append("session") or run(*args))
        for _ in range(2):  # DDP's first step has one bucket.
            events.clear()
            model(rows()).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert "session" in events[events.index("bucket") :]
