"""Stock models of transformers are one graph with their loss, and decoding stays out of the way."""

from itertools import cycle, islice

import pytest
import torch
from capture_kit import Pair, products_in_torch
from tiny_language_models import tiny_model, token_batches
from torch.nn.utils import parameters_to_vector

from ort_strategy import Options, report
from ort_strategy.dynamo.tree import CapturedTree


def assert_one_graph(model):
    pair = Pair(model)
    for batch in token_batches():
        pair.check(**batch)
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_fifty_steps_in_one_graph_move_the_weights_as_eager_does(name):
    torch.manual_seed(0)
    pair, batches = Pair(tiny_model(name)), list(token_batches())
    start = parameters_to_vector(pair.eager.parameters())

    def change(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for batch in islice(cycle(batches), 50):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        return parameters_to_vector(model.parameters()) - start

    expected = change(pair.eager)
    assert (change(pair.ort) - expected).norm() < 1e-3 * expected.norm()
    assert (pair.report.exports, pair.report.graph_breaks, pair.report.fallbacks) == (1, (), ())
    assert products_in_torch(lambda: pair.ort(**batches[0]).loss.backward()) == 0


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [
        ("gpt2", True),
        pytest.param("bert", False, marks=pytest.mark.slow),
        pytest.param("llama", False, marks=pytest.mark.slow),
    ],
)
def test_one_graph_with_checkpointing_and_frozen_embeddings(name, reentrant):
    model = tiny_model(name)
    model.base_model.requires_grad_(False)
    next(
        parameter for parameter in reversed(list(model.base_model.parameters())) if parameter.ndim == 2
    ).requires_grad_()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_one_graph(model)


@pytest.mark.parametrize("whole_call", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_exports_nothing(name, whole_call):
    model, prompt = tiny_model(name).eval(), torch.randint(50, (2, 4))

    def decode():
        return model.generate(prompt, attention_mask=torch.ones(2, 4), max_new_tokens=4)

    expected = decode()
    with CapturedTree(model, Options()) as tree:
        assert torch.equal(tree.tracer.call(decode, (), {}) if whole_call else decode(), expected)
    assert report(model).exports == 0
    assert all(fallback.deliberate for fallback in report(model).fallbacks)
