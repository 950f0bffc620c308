"""A graph is one node of autograd, where eager has many. What eager's autograd allows still works."""

import pytest
import torch
import torch.nn.functional as F
from eager_kit import Body, assert_as_eager, error_of, rows, steps
from torch import nn

from ort_strategy import ORTModule, UnsupportedError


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


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True, allow_unused=True, materialize_grads=True)[0]


@pytest.mark.parametrize("place", ["forward", "a function"])
def test_the_gradient_of_a_value_inside_forward(place):
    def direct(self, x):
        hidden = self.first(x).tanh()
        y = self.second(hidden).sin()
        float(y.detach().sum())
        return torch.autograd.grad(y.sum(), hidden, create_graph=True)[0]

    def helped(self, x):
        hidden = self.first(x).tanh()
        return slope(self.second(hidden).sin(), hidden)

    assert_as_eager(lambda: Body(direct if place == "forward" else helped))


def test_the_gradient_of_a_result_that_the_graph_uses_is_never_silently_missing():
    model = ORTModule(Body(lambda self, x: (hidden := self.first(x), self.second(hidden))))
    hidden, y = model(rows())
    assert torch.equal(*torch.autograd.grad(y.sum(), y, retain_graph=True), torch.ones_like(y))
    for wanted in (hidden, [hidden, model.first.weight]):
        with pytest.raises(UnsupportedError, match="both returns and uses"):
            torch.autograd.grad(y.sum(), wanted, allow_unused=True, retain_graph=True)


def test_an_optimizer_steps_between_the_backwards_of_two_heads():
    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.second(hidden), self.third(hidden)

    def script(model):
        errors = []
        for stepped in (model.second, model.first, model.third):
            one, other = model(rows().requires_grad_())
            one.sum().backward(retain_graph=True)
            torch.optim.SGD(stepped.parameters(), 0.1).step()
            errors.append(error_of(other.sum().backward))
            if errors[-1]:  # Eager has then added some gradients already.
                model.zero_grad()
                model(rows())[1].sum().backward()
        return errors

    assert_as_eager(lambda: Body(forward, third=nn.Linear(5, 5)), script)
