"""A usual fit exports once for training and once for evaluation, whatever its batches."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from capture_kit import Pair
from lightning_kit import fit_both, trainer
from tiny_language_models import VOCABULARY, LanguageModel, tiny_model, token_batches
from torch.utils.data import DataLoader

from ort_strategy import ORTModule, report

SLOW = pytest.mark.slow


def classifier():
    config = tiny_model("bert").config
    config.num_labels = 3
    return transformers.BertForSequenceClassification(config)


def batches(family, shapes):
    loaded = list(token_batches(shapes))
    if family == "classifier":
        loaded = [batch | {"labels": batch["input_ids"][:, 0] % 3} for batch in loaded]
    return DataLoader(loaded, batch_size=None)


class Evaluated(LanguageModel):
    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def test_step(self, batch):
        self.validation_step(batch)


@pytest.mark.parametrize("family", ["classifier", pytest.param("gpt2", marks=SLOW)])
def test_a_fit_exports_twice_and_later_stages_never(family):
    # The first batch is square, and as long as the model is wide. Neither may be taken for a rule.
    training = batches(family, [(16, 16), (16, 9), (16, 21), (3, 6)])
    validation = batches(family, [(8, 8), (8, 11), (2, 5)])
    eager, model = fit_both(
        lambda: Evaluated(classifier() if family == "classifier" else tiny_model(family)),
        training,
        validation,
        max_epochs=2,
        num_sanity_val_steps=2,
        tolerance=1e-3,
    )
    assert report(model).exports == 2, report(model)

    for stage in (pl.Trainer.validate, pl.Trainer.test):
        calls, held_out = report(model).ort_calls, batches(family, [(5, 13), (4, 7)])
        expected = stage(trainer("auto"), eager, held_out, verbose=False)[0]
        assert stage(trainer("ort"), model, held_out, verbose=False)[0] == pytest.approx(expected, rel=1e-3)
        assert report(model).ort_calls > calls
    assert report(model).exports == 2, report(model)


@SLOW
def test_another_problem_type_is_still_noticed():
    pair, ids = Pair(classifier()), torch.randint(VOCABULARY, (4, 6))
    for _ in range(2):
        pair.check(input_ids=ids, labels=ids[:, 0] % 3)
    assert pair.report.exports == 1 and pair.model.config.problem_type == "single_label_classification"
    for model in pair:
        model.config.problem_type = "regression"
    pair.check(input_ids=ids, labels=torch.rand(4, 3))
    assert pair.report.exports == 2


def test_an_averaged_copy_loads_the_graph_of_its_model():
    model, (batch,) = tiny_model("bert").eval(), token_batches([(4, 9)])
    average = torch.optim.swa_utils.AveragedModel(wrapped := ORTModule(model))
    with torch.no_grad():
        wrapped(**batch)
        for weight in model.parameters():
            weight.mul_(1.5)
        for _ in range(2):
            average.update_parameters(wrapped)
            model.get_input_embeddings().weight.neg_()
        torch.testing.assert_close(average(**batch).logits, average.module.module(**batch).logits)
    assert [graph.cached for graph in report(average).graphs] == [True] and report(average).ort_calls
