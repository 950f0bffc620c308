"""Forward skips the rows that cannot reach a result, and no others."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from kernel_use import Calls, results_and_gradients
from torch import nn

from ort_strategy import ORTModule, report
from ort_strategy.runtime.native import kernel_library

pytestmark = pytest.mark.skipif(getattr(kernel_library(), "isa", "portable") == "portable", reason="no native products")

ROWS = 6
"""The position of the mask among a Product's inputs."""


def batch(size, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (size, 1))
    return torch.randn(size, length, 8, requires_grad=True), mask


def skipping_products(model, folder, batches=None):
    """Checks results and gradients against eager's, at two shapes. Gives how many of forward's products skip rows."""
    wrapped = ORTModule(copy.deepcopy(model), {"strict": True, "save_onnx": folder})
    for inputs in batches or (batch(3, 7), batch(5, 4)):
        torch.testing.assert_close(
            *(results_and_gradients(each, inputs) for each in (wrapped, model)), rtol=1e-4, atol=1e-5
        )
    assert report(wrapped).exports == 1 and report(wrapped).ort_calls > 0
    nodes = [node for file in folder.glob("*_forward*.onnx") for node in onnx.load(file).graph.node]
    return sum(node.op_type == "Product" and any(node.input[ROWS : ROWS + 1]) for node in nodes)


class Encoder(nn.Module):
    """Three products: one before an attention, one after it, and one for a second attention's heads."""

    def __init__(self, head, between=torch.tanh, as_mask=lambda mask: mask):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(nn.Linear(8, 24) for _ in range(2)), nn.LayerNorm(8)
        self.mix, self.head, self.between, self.as_mask = nn.Linear(8, 8), head, between, as_mask

    def attend(self, layer, x, mask):
        heads = layer(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, self.as_mask(mask[:, None, None]))
        return self.norm(x + attended.transpose(1, 2).flatten(2))

    def forward(self, x, mask):
        x = self.between(self.mix(self.attend(self.layers[0], x, mask)))
        return self.head(self.attend(self.layers[1], x, mask), mask)


def first(x, mask):
    return x[:, 0]


HEADS = {
    "first token": first,
    "a padded token": lambda x, mask: x[:, -1],
    "last token": lambda x, mask: x[torch.arange(len(x)), mask.sum(1) - 1],
    "a token from the end": lambda x, mask: x[torch.arange(len(x)), -mask.sum(1)],
    "mean": lambda x, mask: (x * mask.unsqueeze(-1).expand(x.shape).float()).sum(1),
    "gathered": lambda x, mask: x.gather(1, (mask.sum(1) - 1).view(-1, 1, 1).expand(-1, 1, 8)),
    "filled": lambda x, mask: x.masked_fill(~mask[..., None], 0).sum(1),
    "chosen": lambda x, mask: torch.where(mask[..., None], x, 0.5).mean(1),
    "the padding chosen": lambda x, mask: torch.where(mask[..., None], 0.5, x).mean(1),
    "log-likelihood": lambda x, mask: F.nll_loss(x.log_softmax(-1).flatten(0, 1), torch.where(mask, 3, -100).flatten()),
    "labels": lambda x, mask: F.cross_entropy(x.flatten(0, 1), torch.where(mask, 3, -100).flatten()),
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_what_reads_only_some_positions(head, tmp_path):
    assert skipping_products(Encoder(head), tmp_path) == 3


@pytest.mark.parametrize("head", [lambda x, mask: x, lambda x, mask: (x[:, 0], x), lambda x, mask: x.mean(1)])
def test_every_position_that_is_returned_or_mixed_in_keeps_its_value(head, tmp_path):
    assert skipping_products(Encoder(head), tmp_path) == 0


@pytest.mark.parametrize("lowered", [-torch.inf, torch.finfo().min, -3.0])
def test_an_additive_mask_hides_only_what_it_lowers_out_of_reach(lowered, tmp_path):
    model = Encoder(first, as_mask=lambda mask: torch.where(mask, 0, lowered))
    assert skipping_products(model, tmp_path) == 3


def test_a_sequence_whose_keys_are_all_lowered_alike():
    x, mask = batch(3, 7)
    mask[1] = False
    model = Encoder(first, as_mask=lambda mask: torch.where(mask, 0, torch.finfo().min))
    wrapped = ORTModule(model, {"strict": True})
    torch.testing.assert_close(wrapped(x, mask), model(x, mask))
    assert report(wrapped).ort_calls


def test_a_root_mean_square_keeps_a_skipped_row_finite_only_with_its_epsilon(tmp_path):
    def rms(epsilon):
        model = Encoder(first, lambda x: x * (x.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt())
        nn.init.zeros_(model.mix.bias)
        return model

    assert skipping_products(rms(1e-6), tmp_path / "with") == 3
    assert skipping_products(rms(0), tmp_path / "without") == 1
    assert skipping_products(rms(1e-30), tmp_path / "tiny") == 1


def test_the_slope_at_a_skipped_row_does_not_overflow_float16():
    model = Encoder(first, lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).half()
    nn.init.zeros_(model.mix.bias)
    (x, mask), wrapped = batch(3, 7), ORTModule(copy.deepcopy(model), {"strict": True})
    outcomes = (results_and_gradients(each, (x.half(), mask)) for each in (wrapped, model))
    torch.testing.assert_close(*outcomes, rtol=2e-2, atol=2e-2)
    assert report(wrapped).ort_calls


def test_a_custom_backward_sees_every_position(tmp_path):
    class Regularised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad + ctx.saved_tensors[0]

    assert skipping_products(Encoder(first, lambda x: Regularised.apply(x)), tmp_path) == 0


def test_a_hook_that_gives_padding_a_gradient():
    def hooked(x):
        x.register_hook(lambda grad: grad + 1)
        return x.tanh()

    model, inputs = Encoder(first, hooked), batch(3, 7)
    wrapped = ORTModule(copy.deepcopy(model))
    torch.testing.assert_close(
        *(results_and_gradients(each, inputs) for each in (wrapped, model)), rtol=1e-4, atol=1e-5
    )
    assert report(wrapped).ort_calls


def test_a_trained_gate_that_is_zero_still_gets_its_gradient(tmp_path):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.shares = nn.Parameter(torch.zeros(3, 7, 1))

        def forward(self, x, mask):
            return (x * self.shares).sum(1)

    assert skipping_products(Encoder(Gate()), tmp_path, [batch(3, 7)]) == 0


class Logits(Calls):
    def forward(self, ids, mask):
        return self.function(input_ids=ids, attention_mask=mask).logits


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["Bert", "Llama"])
@pytest.mark.slow
def test_classifiers_from_transformers(family, attention, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=9, pad_token_id=0, use_cache=False, **sizes)
    config._attn_implementation = attention
    net = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    masks = [batch(*shape)[1].long() for shape in ((3, 7), (5, 4))]
    batches = [(torch.randint(1, 9, mask.shape) * mask, mask) for mask in masks]
    assert skipping_products(Logits(net), tmp_path, batches) >= 9


class WrittenOut(Encoder):
    def attend(self, layer, x, mask):
        queries, keys, values = layer(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        weights = self.as_mask(queries @ keys.mT / 2, mask[:, None, None]).softmax(-1)
        return self.norm(x + (weights @ values).transpose(1, 2).flatten(2))


LOWEST = torch.finfo().min


@pytest.mark.parametrize(
    ("hide", "count"),
    [
        (lambda scores, mask: scores + torch.where(mask, 0, LOWEST), 3),
        (lambda scores, mask: scores.masked_fill(~mask, LOWEST), 3),
        (lambda scores, mask: torch.where(mask, scores, LOWEST), 3),
        (lambda scores, mask: scores.masked_fill(~(mask & mask.mT), LOWEST), 3),
        (lambda scores, mask: scores + torch.where(mask, 0, -3.0), 3),
        (lambda scores, mask: scores.masked_fill(~mask, -3.0), 0),
        (lambda scores, mask: scores.masked_fill(~mask, LOWEST).mT, 0),
        (lambda scores, mask: (scores + torch.where(mask, LOWEST, 0)).masked_fill(~mask, LOWEST), 0),
    ],
)
def test_attention_that_is_written_out(hide, count, tmp_path):
    batches = [batch(3, 7), batch(5, 4)]
    batches[1][1][2] = False
    assert skipping_products(WrittenOut(first, as_mask=hide), tmp_path, batches) == count
