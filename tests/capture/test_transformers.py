"""Stock models of transformers are one graph with their loss, and decoding stays out of the way."""

import pytest
import torch
import transformers as tf
from capture_kit import Pair

from ort_strategy import Options, report
from ort_strategy.compiler.capture.tree import CapturedTree

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
MODELS = {
    "bert": lambda: tf.BertForMaskedLM(
        tf.BertConfig(**SMALL, intermediate_size=24, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    ),
    "distilbert": lambda: tf.DistilBertForMaskedLM(
        tf.DistilBertConfig(**SMALL, hidden_dim=24, dropout=0.0, attention_dropout=0.0)
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(**SMALL, **NO_SPECIAL_TOKENS, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    ),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, **NO_SPECIAL_TOKENS, intermediate_size=24)),
}


def padded_batch(size, length):
    tokens = torch.randint(3, 50, (size, length))
    mask = torch.arange(length) < torch.randint(2, length, (size, 1))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def assert_one_graph(model):
    pair = Pair(model)
    pair.check(**padded_batch(3, 7))
    pair.check(**padded_batch(2, 12))
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_with_the_loss(name):
    assert_one_graph(MODELS[name]())


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [
        ("gpt2", True),
        pytest.param("bert", False, marks=pytest.mark.slow),
        pytest.param("distilbert", True, marks=pytest.mark.slow),
        pytest.param("llama", False, marks=pytest.mark.slow),
    ],
)
def test_one_graph_with_checkpointing_and_frozen_embeddings(name, reentrant):
    model = MODELS[name]()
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
    model, prompt = MODELS[name]().eval(), torch.randint(50, (2, 4))

    def decode():
        return model.generate(prompt, attention_mask=torch.ones(2, 4), max_new_tokens=4)

    expected = decode()
    with CapturedTree(model, Options()) as tree:
        assert torch.equal(tree.call(decode) if whole_call else decode(), expected)
    assert report(model).exports == whole_call  # The call's own `torch.ones`.
