"""The callbacks, in real runs."""

import random
import types
from dataclasses import dataclass

import lightning.pytorch as pl
import numpy as np
import onnx
import onnxruntime
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy
from lightning_kit import (
    GAN,
    Classifier,
    ClassifierSteps,
    assert_on_ort,
    assert_same_change,
    loader,
    seeded,
    trainer,
    weights,
)
from tiny_language_models import LanguageModel, tiny_model, token_batches
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from ort_strategy import Options, UnsupportedError, report
from ort_strategy.callbacks import ONNXExport, ORTCallback, ORTReport, ParityCheck


class Recorder(CSVLogger):
    def __init__(self, folder):
        super().__init__(folder)
        self.figures = {}

    def log_metrics(self, metrics, step=None):
        self.figures.update(metrics)


class Old(ClassifierSteps, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(("package", "build"), [(pl, Classifier), (pytorch_lightning, Old)])
def test_ort_callback_under_the_default_strategy(package, build):
    eager, model, check = seeded(build), seeded(build), ParityCheck(every_n_steps=2)
    start = weights(model)
    trainer("auto", package).fit(eager, loader())
    run = trainer("auto", package, callbacks=[ORTCallback(), check, ORTReport()])
    run.fit(model, loader())
    assert_same_change(start, weights(eager), weights(model))
    assert len(check.errors) == 2

    calls = assert_on_ort(model).ort_calls
    expected = [eager.net(x) for x, _ in loader()]
    torch.testing.assert_close([model.net(x) for x, _ in loader()], expected)
    assert report(model).ort_calls == calls
    torch.testing.assert_close(run.predict(model, loader()), expected)
    assert report(model).ort_calls > calls


def test_ort_callback_refuses_what_cannot_work():
    class Sharding(FSDPStrategy):
        pass

    run = trainer(Sharding())
    with pytest.raises(UnsupportedError, match="cannot work with FSDPStrategy"):
        ORTCallback().setup(run, Classifier(), "fit")
    with pytest.raises(UnsupportedError, match="cannot work with ORTStrategy"):
        trainer("ort", callbacks=ORTCallback(Options(strict=True))).fit(Classifier(), loader())
    with pytest.raises(UnsupportedError, match="a second ORTCallback"):
        trainer("auto", callbacks=[ORTCallback(), ORTCallback()]).fit(Classifier(), loader())


@pytest.mark.parametrize("after_steps", [2, 100])
def test_ort_report_prints_once_and_logs(after_steps, tmp_path, capsys):
    logger, model = Recorder(tmp_path), Classifier()
    trainer("ort", logger=logger, callbacks=ORTReport(after_steps), max_epochs=2).fit(model, loader())
    final = assert_on_ort(model)
    assert capsys.readouterr().out.count("ORT nodes") == 1
    figures = [logger.figures[f"ort/{name}"] for name in ("exports", "ort_calls", "ort_nodes", "fallbacks")]
    assert figures == [1, final.ort_calls, final.ort_nodes, 0]


class Stateful(Classifier):
    """Has every kind of state that an extra step could disturb."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(10))
        self.net.insert(2, nn.Dropout(0.3))
        self.accuracy = MulticlassAccuracy(3)
        self.history = []
        self.count = 0
        self.generator = torch.Generator().manual_seed(0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return types.SimpleNamespace(x=batch[0], y=batch[1])

    def training_step(self, batch, batch_idx):
        batch.x.add_(random.random() + np.random.rand() + torch.rand(1, generator=self.generator))
        logits = self.net(batch.x)
        loss = F.cross_entropy(logits, batch.y)
        self.accuracy(logits, batch.y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True, batch_size=4)
        self.lr_schedulers().step()
        self.history.append(loss.item())
        self.count += 1
        return {"loss": loss}


@pytest.mark.parametrize(("build", "arguments"), [(Stateful, {"accumulate_grad_batches": 2}), (GAN, {})])
def test_parity_check_does_not_disturb_the_run(build, arguments):
    check, outcomes = ParityCheck(every_n_steps=1), []
    for callbacks in ([], [check]):
        pl.seed_everything(0, verbose=False)
        model = build()
        run = trainer("ort", callbacks=callbacks, **arguments)
        run.fit(model, loader())
        draws = [torch.rand(1), random.random(), np.random.rand()]
        own = [getattr(model, name, 0) for name in ("history", "count")]
        outcomes.append([weights(model), run.callback_metrics, run.global_step, draws, own])

    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(check.errors) == 4 and max(check.errors) < 1e-4
    assert_on_ort(model)


class Faulty(nn.Linear):
    """Stands in for a wrong kernel: when captured, its bias gets twice the gradient."""

    def forward(self, x):
        bias = 2 * self.bias - self.bias.detach() if torch.compiler.is_compiling() else self.bias
        return F.linear(x, self.weight, bias)


def test_parity_check_names_the_parameter_that_differs():
    model = Classifier()
    model.net[2] = Faulty(10, 3)
    with pytest.raises(RuntimeError, match=r"At step 0, .* in the gradient of net\.2\.bias by 1\. "):
        trainer("ort", callbacks=ParityCheck()).fit(model, loader())
    with pytest.warns(RuntimeWarning, match=r"net\.2\.bias"):
        trainer("ort", callbacks=ParityCheck(strict=False)).fit(model, loader())
    assert_on_ort(model)


def test_parity_check_needs_ort():
    with pytest.raises(UnsupportedError, match="nothing to compare"):
        trainer("auto", callbacks=ParityCheck()).fit(Classifier(), loader())


def run_stock(path, **inputs):
    assert {node.domain for node in onnx.load(path, load_external_data=False).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return {info.name: torch.from_numpy(value) for info, value in zip(session.get_outputs(), outputs, strict=True)}


@pytest.mark.parametrize("example", [None, torch.ones(1, 6)], ids=["observed", "example_input_array"])
def test_onnx_export_writes_the_trained_model_for_any_batch(example, tmp_path):
    model, path = Stateful(), tmp_path / "out" / "model.onnx"
    model.example_input_array = example
    trainer("ort", callbacks=ONNXExport(path)).fit(model, loader())
    assert_on_ort(model)
    assert model.net.training and model.count == 4
    assert list(path.parent.iterdir()) == [path]

    x = torch.randn(7, 6)
    torch.testing.assert_close(run_stock(path, input=x), {"output": model.net.eval()(x)})


@pytest.mark.slow
def test_onnx_export_of_a_model_that_takes_and_gives_dataclasses(tmp_path):
    @dataclass(frozen=True)
    class Box:
        x: torch.Tensor

    class Boxed(Classifier):
        def forward(self, box):
            return Box(self.net(box.x))

        def logits(self, x):
            return self(Box(x)).x

    model, path, x = Boxed(), tmp_path / "model.onnx", torch.randn(7, 6)
    trainer("ort", callbacks=ONNXExport(path)).fit(model, loader())
    assert_on_ort(model)
    torch.testing.assert_close(run_stock(path, box_x=x), {"output_x": model.net.eval()(x)})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_onnx_export_of_a_transformers_model(family, tmp_path):
    model, path = LanguageModel(tiny_model(family)), tmp_path / "model.onnx"
    trainer("ort", callbacks=ONNXExport(path)).fit(model, token_batches())
    assert_on_ort(model)

    inputs = {"input_ids": torch.randint(50, (2, 13)), "attention_mask": torch.ones(2, 13, dtype=torch.long)}
    inputs["attention_mask"][0, 9:] = 0
    expected = {"logits": model.model.eval()(**inputs).logits}
    torch.testing.assert_close(run_stock(path, **inputs), expected)


@pytest.mark.slow
def test_onnx_export_above_two_gigabytes(tmp_path):
    class Large(Classifier):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(90_000_000, 6, _weight=torch.ones(90_000_000, 6), _freeze=True)
            self.table.weight[-1] = 2

        def forward(self, ids):
            return self.net(self.table(ids))

    model, path, ids = Large(), tmp_path / "large.onnx", torch.tensor([0, 89_999_999])
    trainer("ort", callbacks=ONNXExport(path, input_sample=ids)).fit(model, loader())
    assert_on_ort(model)
    data = tmp_path / "large.onnx.data"
    assert data.stat().st_size > 2**31
    torch.testing.assert_close(run_stock(path, ids=ids), {"output": model(ids)})
    data.unlink()


def test_onnx_export_finds_faults_before_training(tmp_path):
    model = GAN()
    with pytest.raises(ValueError, match=r"module=\.\.\., such as one of \['generator', 'critic'\]"):
        trainer("ort", callbacks=ONNXExport(tmp_path / "model.onnx")).fit(model, loader())
    assert model.global_step == 0
    with pytest.raises(TypeError, match="opset"):
        ONNXExport(tmp_path / "model.onnx", opset=18)
