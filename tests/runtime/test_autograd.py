"""An exported graph behaves in autograd as the eager operators would."""

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, assert_on_ort, by_dynamo, step, wrapped
from torch import nn

from ort_strategy import ORTModule, UnsupportedError, report


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.used, self.unused = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.used(hidden), self.unused(hidden).exp(), hidden


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("wrap", [wrapped, by_dynamo])
def test_an_unused_head_has_no_gradient_and_does_not_move(wrap):
    model = TwoHeads()
    nn.init.constant_(model.unused.bias, 1e4)  # Its output is infinite, so a zero gradient would become NaN.
    pair, x = Pair(model, wrap), torch.randn(5, 4)
    before = model.unused.weight.clone()
    for each in (pair.ort, pair.eager):
        each(x)[0].sum().backward()
    torch.testing.assert_close(gradients(model), gradients(pair.eager))
    torch.optim.AdamW(model.parameters()).step()
    assert model.unused.weight.grad is None
    assert torch.equal(model.unused.weight, before)
    assert pair.report.ort_calls == 2


def test_retain_graph_works_at_any_step():
    pair, x = Pair(TwoHeads()), torch.randn(5, 4)
    pair.check()
    for model in (pair.ort, pair.eager):
        model.zero_grad()
        first, second, _ = model(x)
        first.sum().backward(retain_graph=True)
        second.sum().backward(retain_graph=True)
        (first * second).sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.sum().backward()
    torch.testing.assert_close(*map(gradients, pair))


def penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    ((slope.norm(dim=1) - 1).square().mean() + model(x).mean()).backward()


def test_a_gradient_penalty_gives_eagers_gradients():
    pair, x = Pair(Net()), torch.randn(5, 4)
    penalty(pair.ort, x)
    penalty(pair.eager, x)
    torch.testing.assert_close(*map(gradients, pair))
    assert pair.report.ort_calls


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    ("between", "obstacle"),
    [
        (lambda self, h: F.dropout(h), "random numbers"),
        (lambda self, h: self.norm(h), "in place"),
        (lambda self, h: Reverse.apply(h), "autograd.Function"),
    ],
)
def test_double_backward_that_cannot_be_right_says_what_to_set(between, obstacle):
    model = ORTModule(Net(between, norm=nn.BatchNorm1d(8)))
    with pytest.raises(UnsupportedError, match=f"{obstacle}.*exclude"):
        penalty(model, torch.randn(5, 4))
    assert_on_ort(model)


def test_observing_a_result_that_the_graph_also_uses_is_refused():
    model, x, seen = ORTModule(TwoHeads()), torch.randn(5, 4), []
    for observe in (torch.Tensor.retain_grad, lambda hidden: hidden.register_hook(seen.append)):
        head, _, hidden = model(x)
        observe(hidden)
        loss = head.sum()
        with pytest.raises(UnsupportedError, match="exclude"):
            loss.backward()
    head, _, hidden = model(x)
    hidden.register_hook(seen.append)
    del hidden
    with pytest.raises(UnsupportedError, match="exclude"):
        head.sum().backward()

    head, *_ = model(x)
    head.retain_grad()
    (head * 2).sum().backward()
    assert head.grad.eq(2).all()
    assert_on_ort(model)


def test_autograd_grad_of_a_result_is_whole_or_refused():
    pair, x = Pair(TwoHeads()), torch.randn(5, 4)

    def whole(model):
        head, _, hidden = model(x)
        loss = head.square().sum()
        return [
            *torch.autograd.grad(loss, head, retain_graph=True),
            *torch.autograd.grad(hidden.square().sum(), hidden, retain_graph=True),
            *torch.autograd.grad(loss + hidden.sum(), model.body.weight),
        ]

    torch.testing.assert_close(whole(pair.ort), whole(pair.eager))
    assert pair.report.ort_calls == 2
    head, _, hidden = pair.ort(x)
    with pytest.raises(UnsupportedError, match=r"autograd.grad.*exclude"):
        torch.autograd.grad(head.sum() + hidden.sum(), hidden)


LAYOUTS = {
    "transposed": lambda: torch.randn(4, 5).t(),
    "sliced": lambda: torch.randn(11, 9)[1::2, 1::2],
    "expanded": lambda: torch.randn(1, 4).expand(5, 4),
    "channels last": lambda: torch.randn(2, 3, 5, 4).contiguous(memory_format=torch.channels_last),
    "empty": lambda: torch.randn(0, 4),
    "batch of one": lambda: torch.randn(1, 4),
    "lazily negated": lambda: torch.randn(5, 4, dtype=torch.cfloat).conj().imag,
}


class Scaled(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale, (x * self.weight[0]).sin(), (x + scale).transpose(0, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout_give_eagers_values_and_strides(layout):
    pair, x, scale = Pair(Scaled(4, 3)), LAYOUTS[layout](), torch.tensor(1.5)
    results = [step(model, x, scale) for model in (pair.ort, pair.eager)]
    torch.testing.assert_close(*results, equal_nan=True)
    if x.numel() > 4:
        assert [y.stride() for y in results[0][0]] == [y.stride() for y in results[1][0]]
    assert pair.report.ort_calls


@pytest.mark.parametrize("training", [True, False])
def test_a_tensor_that_escaped_from_a_transform_is_an_input_like_any_other(training):
    def keep(x):
        escaped.append(x * 2)
        return x.sum()

    pair, escaped, x = Pair(Net()), [], torch.randn(5, 4)
    torch.func.grad(keep)(x)
    with torch.set_grad_enabled(training):
        for each in (x, *escaped):
            calls = pair.report.ort_calls
            torch.testing.assert_close(pair.ort(each), pair.eager(each))
            assert pair.report.ort_calls > calls


def test_a_tensor_that_outlives_a_transform_passes_its_gradient_on():
    pair, gradients = Pair(Net()), []
    for model in (pair.ort, pair.eager):
        x, leaked = torch.ones(5, 4, requires_grad=True), []
        torch.func.grad(lambda x: leaked.append(x * 2) or x.sum())(x)  # noqa: B023
        gradients.append(torch.autograd.grad(model(leaked[0]).sum(), x))
    torch.testing.assert_close(*gradients)
    assert pair.report.ort_calls


def test_backward_under_compiled_autograd():
    pair, x = Pair(Net()), torch.randn(5, 4)
    pair.eager(x).sum().backward()
    loss = pair.ort(x).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close(gradients(pair.ort), gradients(pair.eager))
    assert pair.report.ort_calls == 2


def test_tied_weights():
    model = Net(lambda self, h: self.right(self.left(h).tanh()), left=nn.Linear(8, 8), right=nn.Linear(8, 8))
    model.right.weight = model.left.weight
    Pair(model).check()


def test_inputs_changed_in_place():
    class Model(nn.Linear):
        def forward(self, x, counts):
            counts[1:] += 1
            return super().forward(x.relu_()) * counts.clone()

    pair, results = Pair(Model(4, 3)), []
    for model in (pair.ort, pair.eager):
        leaf, counts = torch.linspace(-1, 1, 20).view(5, 4).requires_grad_(), torch.ones(3)
        x = leaf * 2
        output = model(x, counts)
        counts += 1
        (output.sum() + x.square().sum()).backward()
        results.append((output, x, counts, leaf.grad, gradients(model)))
    torch.testing.assert_close(*results)
    assert pair.report.ort_calls


def test_results_share_memory_only_where_eagers_do():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, y[0], y.clone(), y * 2, y * 2, x.clone()

    model, x = ORTModule(Model(4, 3)), torch.randn(5, 4)
    results = [*model(x), x]
    storages = [result.untyped_storage().data_ptr() for result in results]
    assert storages[0] == storages[1]
    assert len(set(storages)) == len(results) - 1
    results[3] += 1
    sum(result.sum() for result in results).backward()
    assert report(model).ort_calls == 2


def test_gradients_do_not_share_memory():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

        def forward(self, x):
            return ((x + self.a) + self.b).sin()

    pair, x = Pair(Model()), torch.randn(5, 4)
    for model in (pair.ort, pair.eager, pair.ort, pair.eager):
        model(x).sum().backward()
    torch.testing.assert_close(*map(gradients, pair))
    assert pair.report.ort_calls == 4
