"""What stays in torch: errors in the user's code, excluded modules, and calls under a transform."""

import copy

import pytest
import torch
from capture_kit import Net, Pair, by_dynamo, compiled, mlp, products_in_torch, step, wrapped
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ort_strategy import UnsupportedError, report
from ort_strategy.errors import ORTWarning

either_entry = pytest.mark.parametrize("wrap", [wrapped, by_dynamo])


def picky(self, hidden):
    if hidden.ndim != 2:
        raise KeyError("a matrix, please")
    return hidden


def asserting(self, hidden):
    assert not hidden.isnan().any(), "diverged"
    return hidden


@pytest.mark.parametrize(
    ("between", "bad_input"),
    [(None, torch.ones(5, 7)), (None, torch.ones(5, 4).long()), (None, "text"), (picky, torch.ones(2, 5, 4))],
    ids=["shape", "dtype", "type", "raise"],
)
def test_an_error_is_eagers_and_leaves_no_trace(between, bad_input):
    pair = Pair(Net(between))
    with pytest.raises(Exception) as expected:
        pair.eager(bad_input)
    with pytest.raises(Exception) as raised:
        pair.ort(bad_input)
    assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))
    exports = pair.report.exports
    pair.check()
    assert (pair.report.exports - exports, pair.report.graph_breaks, pair.report.fallbacks) == (1, (), ())


def test_an_assertion_on_values_stays_an_assertion():
    pair = Pair(Net(asserting))
    pair.check()
    with pytest.raises(AssertionError, match="diverged"):
        pair.ort(torch.full((5, 4), torch.nan))


@torch.library.custom_op("capture_tests::miscounted", mutates_args=())
def miscounted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


miscounted.register_fake(lambda x: x.new_empty(x.shape[0], 99))


def test_code_that_dynamo_fails_on_runs_in_torch_and_says_so():
    pair, x = Pair(Net(lambda self, hidden: miscounted(hidden) + hidden)), torch.randn(5, 4)
    with torch.no_grad():
        with pytest.warns(ORTWarning, match="Dynamo failed"):
            torch.testing.assert_close(pair.ort(x), pair.eager(x))
        with pytest.raises(UnsupportedError, match=__file__):
            wrapped(pair.eager, strict=True)(x)
    assert pair.report.fallbacks[0].op == "Net"


@either_entry
def test_strict_raises_unsupported_error_itself(wrap):
    model = wrap(Net(lambda self, hidden: torch.special.bessel_j0(hidden)), strict=True)
    with pytest.raises(UnsupportedError, match="bessel_j0") as raised, torch.no_grad():
        model(torch.randn(5, 4))
    assert str(raised.value).count("aten.") == 1  # The layers around it could run.


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


@pytest.mark.parametrize(("exclude", "layers"), [("blocks.1.0", 1), ("blocks.[02]", 2)])
def test_exclude_leaves_just_the_named_modules_in_torch(exclude, layers):
    pair, x = Pair(Stack(), exclude=exclude, strict=True), torch.randn(5, 4)
    with torch.no_grad():
        pair.check()
        assert products_in_torch(lambda: pair.ort(x)) == layers
    assert [fallback.deliberate for fallback in pair.report.fallbacks] == [True] * layers


def test_exclude_follows_a_replaced_child_and_binds_no_other_wrapper():
    pair = Pair(Net(), exclude="last")
    pair.check()
    pair.ort.last = nn.Linear(8, 3)
    pair.eager.last = copy.deepcopy(pair.ort.last)
    pair.check()
    assert products_in_torch(lambda: pair.ort(torch.randn(5, 4))) == 1
    other = Pair(pair.model)
    other.check()
    assert (other.report.exports, other.report.graph_breaks) == (1, ())


def test_excluding_an_unknown_name_is_an_error():
    with pytest.raises(ValueError, match=r"no submodule 'lats'.*'last'"):
        wrapped(Net(), exclude="lats")


def test_exclude_is_refused_aloud_under_torch_compile():
    with pytest.warns(ORTWarning, match="exclude has no effect"), torch.no_grad():
        Pair(Net(), by_dynamo, exclude="last").check()


@either_entry
def test_force_torch_forward(wrap, monkeypatch):
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_FORCE_TORCH_FORWARD")
    pair, x = Pair(mlp(width=19), wrap), torch.randn(5, 4)
    torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x))
    assert (pair.report.ort_calls, pair.report.exports, len(pair.report.fallbacks)) == (0, 0, 1)


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def per_sample_gradients(model, x):
    def loss(weights, sample):
        return torch.func.functional_call(model, weights, (sample,)).sum()

    return list(torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


TRANSFORMS = {
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "vmap": lambda model, x: torch.func.vmap(model)(torch.stack([x, -x])),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "dual": dual,
    "per_sample": per_sample_gradients,
}


@either_entry
def test_transforms_give_eagers_results_and_do_not_end_capture(wrap):
    pair, x = Pair(Net(), wrap), torch.randn(5, 4)
    for transform in TRANSFORMS.values():
        torch.testing.assert_close(transform(pair.ort, x), transform(pair.eager, x))
        if wrap is wrapped:
            pair.check(x)


def test_a_dispatch_mode_sees_the_operators_and_does_not_end_capture():
    pair, counts = Pair(mlp()), []
    for model in (pair.eager, pair.ort):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(5, 4))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    pair.check()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_cannot_be_traced_recomputes_as_it_computed(reentrant):
    def inner(self, hidden):
        torch._dynamo.graph_break()
        return self.middle(hidden)

    def between(self, hidden):
        return checkpoint(inner, self, hidden, use_reentrant=reentrant)

    pair = Pair(Net(between, middle=nn.Sequential(nn.Linear(8, 8), nn.Dropout())))
    x, results = torch.randn(5, 4), []
    for model in (pair.ort, pair.eager):
        torch.manual_seed(0)
        results.append(step(model, x))
    torch.testing.assert_close(*results)
    assert report(pair.ort).ort_calls


def normalised_under_checkpoint(reentrant, norm):
    def between(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=reentrant)
        return hidden

    return Net(between, blocks=nn.ModuleList(nn.Sequential(nn.Linear(8, 8), norm) for norm in (norm(), norm())))


class FunctionalNorm(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)


def assert_left_in_torch_with_eagers_buffers(pair):
    x = torch.randn(5, 4)
    with pytest.warns(ORTWarning, match="changes a buffer"):
        for _ in range(2):
            torch.testing.assert_close(step(pair.ort, x), step(pair.eager, x))
    torch.testing.assert_close(dict(pair.model.named_buffers()), dict(pair.eager.named_buffers()))
    for model in pair:
        model.eval()
    pair.check()


@either_entry
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, FunctionalNorm])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_norm_updates_its_statistics_as_often_as_in_eager(reentrant, norm, wrap):
    assert_left_in_torch_with_eagers_buffers(Pair(normalised_under_checkpoint(reentrant, lambda: norm(8)), wrap))


def test_a_batch_norm_that_is_checkpointed_in_only_its_first_call():
    def between(self, hidden):
        return self.norm(checkpoint(self.norm, hidden, use_reentrant=False).sin())

    assert_left_in_torch_with_eagers_buffers(Pair(Net(between, norm=nn.BatchNorm1d(8))))


def test_a_checkpoint_that_is_left_in_torch_draws_the_same_dropout_mask_again():
    pair = Pair(normalised_under_checkpoint(False, lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())))
    x, results = torch.randn(5, 4), []
    with pytest.warns(ORTWarning, match="changes a buffer"):
        for model in (pair.ort, pair.eager):
            torch.manual_seed(0)
            results.append(step(model, x))
    torch.testing.assert_close(*results)


@either_entry
def test_a_checkpoint_that_is_left_in_torch_notices_a_changed_input(wrap):
    def between(self, hidden):
        hidden = hidden * 2
        hidden += checkpoint(self.block, hidden, use_reentrant=False)
        return hidden

    pair, x = Pair(Net(between, block=nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8))), wrap), torch.randn(5, 4)
    with pytest.warns(ORTWarning, match="changes a buffer"):
        for model in (pair.eager, pair.ort):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                step(model, x)


def test_hooks_see_what_eagers_do_of_a_checkpoint_that_is_left_in_torch():
    def packed(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            step(model, torch.randn(5, 4))
        return shapes

    pair = Pair(normalised_under_checkpoint(False, lambda: nn.BatchNorm1d(8)))
    with pytest.warns(ORTWarning, match="changes a buffer"):
        assert packed(pair.ort) == packed(pair.eager)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="eager has no forward mode through a checkpoint either")
def test_a_checkpoint_under_forward_mode_draws_the_same_dropout_mask_again():
    def between(self, hidden):
        return checkpoint(self.block, hidden, use_reentrant=False)

    pair = Pair(Net(between, block=nn.Sequential(nn.Linear(8, 8), nn.Dropout())), compiled)
    x, gradients = torch.randn(5, 4), []
    for model in (pair.ort, pair.eager):
        model(x)
        torch.manual_seed(0)
        with forward_ad.dual_level():
            forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).primal.sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert pair.report.ort_calls == 1


def test_a_batch_norm_after_a_checkpoint_stays_in_the_graph():
    def between(self, hidden):
        return self.norm(checkpoint(torch.sin, hidden, use_reentrant=False))

    Pair(Net(between, norm=nn.BatchNorm1d(8)), strict=True).check()


def test_a_checkpointed_batch_norm_that_is_frozen_stays_in_the_graph():
    pair = Pair(normalised_under_checkpoint(False, lambda: nn.BatchNorm1d(8).eval()))
    pair.check()
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())
