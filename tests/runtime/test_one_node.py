"""A graph is one node of autograd, where eager has many. What eager's autograd allows still works."""

import pytest
import torch
import torch.nn.functional as F
from eager_kit import Body, assert_as_eager, error_of, rows, steps
from torch import nn


def probes():
    """Two heads on features that need no gradient."""
    return Body(lambda self, x: (self.first(x.tanh()).sigmoid(), self.second(x.tanh()).sigmoid()))


def trunk():
    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.second(hidden), hidden * 2

    return Body(forward)


@pytest.mark.parametrize("build", [probes, trunk])
@pytest.mark.parametrize("order", [(0, 1), (1, 0, 1), (0, 0)])
def test_backward_on_each_head_in_turn_works_or_fails_as_in_eager(build, order):
    def script(model):
        heads, errors = model(rows()), []
        for head in order:
            before = [None if x.grad is None else x.grad.clone() for x in model.parameters()]
            errors.append(error_of(heads[head].sum().backward))
            if errors[-1]:  # Eager has by then reached some weights.
                model.zero_grad()
                return errors, before
        return errors

    assert_as_eager(build, script)


def test_a_weight_that_changes_before_its_heads_backward_is_an_error():
    def script(model):
        heads = model(rows().requires_grad_())
        heads[0].sum().backward()
        model.zero_grad()
        with torch.no_grad():
            model.second.weight.add_(1)
        error = error_of(heads[1].sum().backward)
        model.zero_grad()
        return error

    assert_as_eager(lambda: Body(lambda self, x: (self.first(x), self.second(x))), script)


def test_the_hooks_of_an_unused_head_are_not_called():
    def script(model):
        called = []
        for name, weight in model.named_parameters():
            weight.register_hook(lambda gradient, name=name: called.append(name) or gradient * 2)
        for head in (1, 0):
            model(rows())[head].sum().backward()
        return sorted(called)

    assert_as_eager(probes, script)


def test_the_hooks_behind_an_unused_input_are_not_called():
    def script(model):
        called, leaves = [], [rows().requires_grad_(), rows().requires_grad_()]
        inputs = [x * 2 for x in leaves]
        result = model(*inputs)[0]
        for number, x in enumerate([*leaves, *inputs]):
            x.register_hook(lambda gradient, number=number: called.append(number) or gradient * 2)
        del inputs, x
        result.sum().backward()
        return sorted(called), [x.grad for x in leaves]

    assert_as_eager(lambda: Body(lambda self, x, y: (self.first(x), self.second(y))), script)


@pytest.mark.parametrize(
    "check", [lambda h: F.binary_cross_entropy(h + 9, h * 0), lambda h: h.long() // (h * 0).long()]
)
def test_a_failing_check_raises_though_nothing_reads_its_result(check):
    def forward(self, x, factor):
        check(x * factor) if factor.ndim else None
        return self.first(x)

    def script(model):
        return model(rows(), torch.ones(())), error_of(model, rows(), torch.ones(1))

    assert_as_eager(lambda: Body(forward), script)


def test_a_statistic_that_is_not_detached():
    def forward(self, x):
        hidden = self.first(x)
        self.total = self.total + hidden.square().mean()
        return self.second(hidden)

    assert_as_eager(lambda: Body(forward, total=torch.zeros(())), lambda model: (steps(model, 4), model.total))


def test_evaluation_and_training_before_one_backward():
    def script(model):
        (model.eval()(rows(6)) * model.train()(rows(6))).sum().backward()

    assert_as_eager(lambda: nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)), script)


@pytest.mark.parametrize("name", ["second.weight", "gain"])
def test_new_data_between_forward_and_backward(name):
    """Eager keeps a view of a linear layer's weight, which has the old data, but the gain itself."""

    def script(model):
        loss, weight = model(rows()).sum(), model.get_parameter(name)
        weight.data = torch.randn_like(weight)
        loss.backward()

    assert_as_eager(lambda: Body(lambda m, x: m.second(m.first(x) * m.gain), gain=nn.Parameter(torch.randn(5))), script)


def test_batched_gradients():
    def script(model):
        x = rows().requires_grad_()
        y = model(x)[0]
        by_vmap = torch.vmap(lambda v: torch.autograd.grad(y, x, v))(torch.randn(4, 3, 5))
        return by_vmap, torch.autograd.functional.jacobian(model, x, vectorize=True)

    assert_as_eager(trunk, script)


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(1, 5), lambda: nn.BatchNorm1d(5)])
def test_the_bias_of_a_norm_may_change_before_backward(norm):
    def script(model):
        loss = model(rows()).sin().sum()
        with torch.no_grad():
            model.get_parameter("1.bias").add_(1)
        loss.backward()

    assert_as_eager(lambda: nn.Sequential(nn.Linear(5, 5), norm(), nn.Linear(5, 5)), script)
