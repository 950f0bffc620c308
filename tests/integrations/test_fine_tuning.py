"""Real fine-tuning under `Trainer(strategy="ort")`, with small stock models."""

import peft
import pytest
import torch
from lightning_kit import (
    MATRIX_PRODUCTS,
    Classifier,
    StepProfile,
    assert_on_ort,
    assert_same_change,
    fit_both,
    loader,
    seeded,
    trainer,
    weights,
)
from tiny_language_models import LanguageModel, tiny_model, token_batches
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_strategy import Options, ORTStrategy, report


@pytest.mark.parametrize(
    "family", ["bert", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "llama"))]
)
def test_a_stock_model_is_one_graph_with_its_loss(family):
    profile = StepProfile()
    _, model = fit_both(lambda: LanguageModel(tiny_model(family)), token_batches(), callbacks=lambda: [profile])
    assert report(model).exports == 1 and not report(model).graph_breaks
    assert not profile.operators & {*MATRIX_PRODUCTS, "aten::_log_softmax"}


class Generating(LanguageModel):
    def __init__(self):
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
        super().__init__(peft.get_peft_model(tiny_model("llama"), lora))
        self.samples = []

    def validation_step(self, batch):
        prompt = batch["input_ids"][1:]
        self.samples.append(self.model.generate(input_ids=prompt, max_new_tokens=12, do_sample=False))


@pytest.mark.slow
def test_lora_with_generation_in_validation():
    profile = StepProfile()
    eager, model = fit_both(
        Generating, token_batches(), token_batches(), callbacks=lambda: [profile], max_epochs=2, limit_val_batches=2
    )
    torch.testing.assert_close(model.samples, eager.samples)
    assert report(model).exports == 1
    assert not profile.operators & MATRIX_PRODUCTS  # in the second epoch, after generation


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh())

    def forward(self, x):
        x = self.first(x)
        if self.reentrant is None:
            return self.last(self.block(x))
        return self.last(checkpoint(self.block, x, use_reentrant=self.reentrant))


class CheckpointedClassifier(Classifier):
    def __init__(self, reentrant, in_step):
        super().__init__()
        self.net = Checkpointed(reentrant)
        self.in_step = in_step

    def logits(self, x):
        return self.net.forward(x) if self.in_step else self.net(x)


@pytest.mark.parametrize("in_step", [False, True], ids=["in the model", "in the step"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_activation_checkpointing_with_dropout(reentrant, in_step):
    fit_both(lambda: CheckpointedClassifier(reentrant, in_step), strategy=ORTStrategy(Options(torch_rng=True)))

    # With ORT's own masks eager is no reference, so one step is checked against the mask that its forward used.
    model, outputs = seeded(lambda: CheckpointedClassifier(reentrant, in_step)), []
    reference = seeded(lambda: CheckpointedClassifier(None, in_step))
    start = weights(model)
    model.net.last.register_forward_pre_hook(lambda _, args: outputs.append(args[0].detach()))
    trainer("ort").fit(model, loader(4))
    mask = outputs[0] != 0
    assert 0 < mask.sum() < mask.numel()
    reference.net.block[1].forward = lambda x: x * mask * 2
    trainer("auto").fit(reference, loader(4))
    assert_same_change(start, weights(reference), weights(model))
    assert_on_ort(model)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_gradient_checkpointing_of_transformers_with_lora(reentrant):
    def build():
        model = tiny_model("gpt2", dropout=0.2, num_hidden_layers=2)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, fan_in_fan_out=True)
        return LanguageModel(peft.get_peft_model(model, lora))

    profile = StepProfile()
    fit_both(build, token_batches(), strategy=ORTStrategy(Options(torch_rng=True)), callbacks=lambda: [profile])
    assert not profile.operators & {"aten::mm", "aten::addmm"}
