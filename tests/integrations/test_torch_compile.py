"""`torch.compile` of a whole model, which is how Accelerate and transformers come in, keeps `ORTModule`'s promises."""

import copy
import functools
import pickle
import types

import numpy
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from capture_kit import Net, Pair, compiled, products_in_torch, step, wrapped
from lightning_kit import seeded
from tiny_language_models import tiny_model, token_batches
from torch import nn

from ort_strategy import ORTModule, UnsupportedError, report


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, dynamo_backend="onnxrt")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_new_batch_size_costs_no_export(dynamic):
    pair = Pair(Net(), functools.partial(torch.compile, backend="onnxrt", dynamic=dynamic))
    for size in (5, 6, 7):
        pair.check(torch.randn(size, 4))
    assert pair.report.exports == 1


def test_an_lstm_is_captured():
    pair = Pair(Net(lambda self, hidden: self.lstm(hidden)[0], lstm=nn.LSTM(8, 8)), compiled)
    pair.check()
    assert pair.report.exports == 1


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x


@pytest.mark.parametrize("wrap", [wrapped, compiled])
def test_a_graph_break_in_a_loop(wrap):
    pair = Pair(Looping(), wrap)
    pair.check()
    assert products_in_torch(lambda: pair.ort(torch.randn(5, 4))) == 0


def test_checkpointed_layers_behind_frozen_embeddings():
    model = tiny_model("llama", use_cache=False)
    model.get_input_embeddings().requires_grad_(False)
    model.gradient_checkpointing_enable()
    pair, batch = Pair(model.train(), compiled), next(iter(token_batches()))
    pair.check(**batch)
    assert products_in_torch(lambda: step(pair.ort, **batch)) == 0


@pytest.mark.slow
def test_switching_checkpointing_on_in_every_step_costs_no_export_and_other_hooks_still_fire():
    pair, batch = Pair(tiny_model("llama", use_cache=False).train(), compiled), next(iter(token_batches()))
    for _ in range(3):
        for model in pair:
            model.enable_input_require_grads()
        pair.check(**batch)
    assert pair.report.exports == 1
    for model in pair:
        model.get_input_embeddings().register_forward_hook(lambda module, inputs, y: 2 * y)
    pair.check(**batch)


def test_numpy_draws_its_own_numbers():
    pair, x = Pair(Net(lambda self, h: h * torch.from_numpy(numpy.random.rand(8)).float()), compiled), torch.ones(5, 4)
    results = []
    for model in (pair.ort, pair.eager):
        numpy.random.seed(0)
        results.append(step(model, x))
    torch.testing.assert_close(*results)
    assert pair.report.ort_calls


def test_exclusions_hold():
    pair = Pair(Net(), compiled, exclude="first")
    pair.check()
    assert products_in_torch(lambda: pair.ort(torch.randn(5, 4))) == 1


def test_the_original_stays_plain_and_other_backends_are_left_alone():
    pair, x = Pair(Net(), compiled), torch.randn(5, 4)
    pair.check()
    assert products_in_torch(lambda: pair.model(x)) == 2
    other = torch.compile(Net(), backend="eager")
    other(x)
    assert report(other).ort_calls == 0


def test_what_is_put_around_the_wrappers_forward_stays():
    pair = Pair(Net(), compiled)
    for model in (pair.ort, pair.eager):
        model.forward = functools.wraps(model.forward)(lambda x, forward=model.forward: forward(x) * 2)
    pair.check()
    pair.check(torch.randn(6, 4))
    assert pair.report.exports == 1 and pair.report.arithmetic.on_ort > 0


def test_a_copy_trains_on_ort_too():
    pair = Pair(Net(), lambda model: copy.deepcopy(compiled(model)))
    torch.testing.assert_close(step(pair.ort, x := torch.randn(5, 4)), step(pair.eager, x))
    assert pair.report.ort_calls == 2


def test_fullgraph_keeps_dynamos_error():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(Looping(), backend="ort", fullgraph=True)(torch.randn(5, 4))


def test_strict_counts_code_that_dynamo_skips():
    product = torch.compiler.disable(lambda h: h @ h.t() @ h)
    with pytest.raises(UnsupportedError, match="outside any graph"):
        compiled(Net(lambda self, h: product(h)), strict=True)(torch.randn(5, 4))


def test_under_accelerate_the_unwrapped_model_is_evaluated_on_ort(accelerator):
    pair, x = Pair(Net(), accelerator.prepare), torch.randn(5, 4)
    pair.check()
    with torch.no_grad():
        torch.testing.assert_close(pair.model(x), pair.eager(x))
        assert products_in_torch(lambda: pair.model(x)) == 0
    assert type(pickle.loads(pickle.dumps(pair.model))) is Net


class WithLoss(nn.Linear):
    def loss(self, x, width):
        return (self(x) @ torch.ones(8, width)).sum()


def test_under_accelerate_a_model_that_is_only_called_through_a_method_runs_on_ort(accelerator):
    model, x = WithLoss(8, 8), torch.randn(4, 8)
    (expected,) = torch.autograd.grad(model.loss(x, 1), model.weight)
    accelerator.backward(accelerator.prepare(model).loss(x, 1))
    torch.testing.assert_close(model.weight.grad, expected)
    assert report(model).ort_calls == 2


def test_under_accelerate_strict_counts_the_products_between_calls(accelerator, monkeypatch):
    monkeypatch.setenv("ORT_STRATEGY_STRICT", "1")
    loss = accelerator.prepare(WithLoss(8, 8)).loss(torch.randn(4, 8), 400)
    with pytest.raises(UnsupportedError, match="between the calls of modules"):
        accelerator.backward(loss)


def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    torch.compiler.reset()
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
    pair = Pair(nn.Sequential(*blocks), lambda model: nn.Sequential(*(torch.compile(x, backend="ort") for x in model)))
    pair.check(torch.randn(5, 4, requires_grad=True))
    pair.check(torch.randn(6, 4, requires_grad=True))
    assert (pair.report.exports, pair.report.ort_calls) == (1, 16)
    assert pair.report.arithmetic.on_ort == pair.report.arithmetic.total > 0


def test_blocks_with_graph_breaks_stay_on_ort():
    torch.compiler.reset()
    pair = Pair(nn.Sequential(Looping(), Looping()), lambda model: nn.Sequential(*map(compiled, model)))
    for _ in range(2):
        pair.check()
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == 0


def test_a_model_that_is_held_by_its_loss():
    pair = Pair(Looping(), lambda model: nn.Sequential(compiled(model)))
    pair.check()
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == 0


def compiled_in_place(model):
    torch.compiler.reset()
    model.compile(backend="ort")
    return model


def test_a_module_that_is_compiled_in_place_is_captured_once_one_graph_does_not_serve():
    whole = Pair(Net(), compiled_in_place)
    for _ in range(2):
        whole.check()
    assert whole.report.exports == 1
    broken = Pair(nn.Sequential(Net(), nn.Linear(3, 4), Looping()), compiled_in_place)
    for _ in range(2):
        broken.check()
    assert products_in_torch(lambda: step(broken.ort, torch.randn(5, 4))) == 0


@pytest.mark.parametrize("regional", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generate(regional):
    model = seeded(lambda: tiny_model("gpt2", num_hidden_layers=2)).eval()
    arguments = {"input_ids": torch.randint(2, 50, (2, 4)), "max_new_tokens": 4}
    expected = model.generate(**arguments)
    torch.compiler.reset()
    model = (compile_regions if regional else torch.compile)(model, backend="onnxrt")
    assert model.generate(**arguments).equal(expected)
    assert (report(model).exports > 0) == regional


def test_a_trainer_sees_the_class_inside_an_ortmodule_and_may_replace_its_forward():
    pair = Pair(Net())
    assert isinstance(pair.ort, Net) and isinstance(pair.ort, ORTModule) and type(pair.ort) is ORTModule
    for model in (pair.ort, pair.eager):
        model.forward = types.MethodType(lambda self, x: self.first(x) @ self.last.weight.T, model)
    pair.check()
    assert products_in_torch(lambda: pair.ort(torch.randn(5, 4))) == 0
    assert products_in_torch(lambda: pair.ort.forward(torch.randn(5, 4))) == 0
