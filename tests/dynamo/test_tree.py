"""Capturing a model in place."""

import copy
import gc
import pickle
import weakref

import torch
from capture_kit import Net, mlp, products_in_torch
from torch import nn

from ort_strategy import Options, ORTModule, report
from ort_strategy.dynamo.tree import CapturedTree


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

    def loss(self, x):
        x = self.net(x)
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def gradients(task, x):
    return torch.autograd.grad(task.loss(x), list(task.parameters()))


def test_outermost_calls_run_on_ort_and_graphs_outlive_the_capture():
    task, x = Task(), torch.randn(5, 4)
    expected = gradients(task, x)
    for _ in range(2):
        with CapturedTree(task, Options()):
            torch.testing.assert_close(gradients(task, x), expected)
            assert products_in_torch(lambda: gradients(task, x)) == 0
        assert report(task).exports == 2  # The two layers share a graph.
    calls = report(task).ort_calls
    gradients(task, x)
    assert report(task).ort_calls == report(task.net).ort_calls == calls > 0


def test_pickles_and_copies_are_plain_and_restoring_leaves_nothing():
    task = Task()
    task.rnn = nn.LSTM(3, 3)
    names = [set(vars(module)) for module in task.modules()]
    with CapturedTree(task, Options(exclude="net")):
        assert b"ort_strategy" not in pickle.dumps(task)
        twin, calls = copy.deepcopy(task), report().ort_calls
        twin.rnn(twin.net(torch.randn(5, 4)))
        assert report().ort_calls == calls
    assert [set(vars(module)) for module in task.modules()] == names
    assert not task.net._forward_hooks_with_kwargs


def test_refresh_follows_replaced_children_however_they_are_wrapped():
    task, x = Task(), torch.randn(5, 4)
    with CapturedTree(task, Options()) as tree, torch.no_grad():
        for wrap in (lambda module: module, ORTModule, torch.compile):
            old, new = task.net, mlp()
            expected = new(x)
            task.net = wrap(new)
            tree.refresh()
            torch.testing.assert_close(task.net(x), expected)
            task.loss(x)
            assert products_in_torch(lambda: task.loss(x)) == 0
            assert "_compiled_call_impl" not in vars(old)


def test_leave_out_and_look_through():
    model, x = nn.Sequential(Net()), torch.randn(5, 4)
    expected = model(x)
    with CapturedTree(
        model, Options(), leave_out=lambda module: module is model[0].last, look_through=lambda module: module is model
    ):
        torch.testing.assert_close(model(x), expected)
        assert products_in_torch(lambda: model(x)) == 1
    assert report(model).graph_breaks[0].reason == "a module is excluded"


def test_a_captured_model_is_freed():
    task = Task()
    CapturedTree(task, Options())
    task.loss(torch.randn(5, 4))
    weight = weakref.ref(task.net.first.weight)
    del task
    gc.collect()
    assert weight() is None
