"""`Trainer(strategy="ort")` on one device, against `strategy="auto"`."""

import copy
import pickle
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from lightning_kit import (
    GAN,
    MATRIX_PRODUCTS,
    QUIET,
    Classifier,
    ClassifierSteps,
    StepProfile,
    assert_on_ort,
    assert_same_change,
    dataset,
    fit_both,
    loader,
    seeded,
    trainer,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from ort_strategy import (
    Options,
    ORTStrategy,
    SkipCheck,
    UnsupportedError,
    register_symbolic,
    report,
    unregister_symbolic,
)
from ort_strategy.diagnostics import fallbacks, progress
from ort_strategy.errors import ORTWarning


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def encode(self, x):
        return self.layer(x).tanh()


class Busy(Classifier):
    """Has no `forward`, and does what real modules do between their layers."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.accuracy = MulticlassAccuracy(3)
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.latest = batch_idx
        x = self.encoder.encode(batch[0])
        for block in self.blocks:
            x = x + block(x)
        logits = self.net(x)
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "step": float(self.global_step)}, on_epoch=True)
        self.losses.append(loss.detach())
        return loss


def test_an_existing_module_runs_unchanged():
    profile = StepProfile()
    eager, model = seeded(Busy), seeded(Busy)
    start = weights(model)
    runs = trainer("auto"), trainer("ort", callbacks=profile)
    for run, module in zip(runs, (eager, model), strict=True):
        run.fit(module, loader(48))

    assert_same_change(start, weights(eager), weights(model))
    torch.testing.assert_close(model.losses, eager.losses)
    torch.testing.assert_close(runs[1].callback_metrics, runs[0].callback_metrics)
    assert_on_ort(model)
    assert len(set(profile.exports)) == 1
    assert "aten::detach" in profile.operators and not profile.operators & MATRIX_PRODUCTS


def test_forward_may_log_and_read_the_trainers_counters():
    class Logging(Classifier):
        def forward(self, x):
            logits = self.net(x) * (1 + self.current_epoch + self.global_step / 10)
            self.log("spread", logits.std())
            return logits

        logits = Classifier.__call__

    _, model = fit_both(Logging, loader(24), max_epochs=2)
    assert "spread" in model.trainer.callback_metrics
    assert report(model).exports == 1


def test_the_stages_run_in_any_order_and_keep_their_graphs():
    results = []
    for strategy in ("auto", "ort"):
        model, run = seeded(Classifier), trainer(strategy, num_sanity_val_steps=1)
        quiet = {"verbose": False}
        stages = [run.predict(model, loader()), run.test(model, loader(), **quiet)]
        calls = report(model).ort_calls
        run.fit(model, loader(), loader())
        exports = report(model).exports
        stages += [run.validate(model, loader(), **quiet), run.predict(model, loader())]
        results.append(stages)

    torch.testing.assert_close(*results)
    assert 0 < calls < assert_on_ort(model).ort_calls
    assert report(model).exports == exports == 2  # training and evaluation


def test_teardown_leaves_the_plain_model_even_after_an_error():
    class Failing(Classifier):
        def on_train_batch_end(self, *_):
            raise ZeroDivisionError

    model = Failing()
    attributes = set(vars(model.net))
    with pytest.raises(ZeroDivisionError):
        trainer("ort").fit(model, loader())
    calls = assert_on_ort(model).ort_calls
    model.net(torch.randn(4, 6))
    assert report(model).ort_calls == calls
    assert set(vars(model.net)) == attributes


@pytest.mark.parametrize(("first", "second"), [("ort", "auto"), ("auto", "ort")])
def test_a_checkpoint_resumes_under_the_other_strategy(first, second, tmp_path):
    eager, begun, resumed = seeded(Classifier), seeded(Classifier), Classifier()
    start, path = weights(eager), tmp_path / "half.ckpt"
    trainer("auto", max_epochs=2).fit(eager, loader())
    run = trainer(first)
    run.fit(begun, loader())
    run.save_checkpoint(path)
    trainer(second, max_epochs=2).fit(resumed, loader(), ckpt_path=path)

    assert_same_change(start, weights(eager), weights(resumed))
    assert_on_ort(begun if first == "ort" else resumed)
    assert b"ort_strategy" not in path.read_bytes()


class Direct(Classifier):
    """Calls `forward` by name, and has a matrix product that belongs to no child."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return self.net(x @ self.mix)

    def logits(self, x):
        Direct.pickled, Direct.twin = pickle.dumps(self), copy.deepcopy(self)
        return self.forward(x)


def test_a_direct_call_of_forward_is_captured_and_copies_stay_plain():
    profile = StepProfile()
    fit_both(Direct, callbacks=lambda: [profile])
    assert not profile.operators & MATRIX_PRODUCTS

    assert b"ort_strategy" not in Direct.pickled
    for twin in (Direct.twin, pickle.loads(Direct.pickled)):
        nn.init.zeros_(twin.net[2].weight)
        assert twin(torch.ones(6)).equal(twin.net[2].bias)


def test_manual_optimization_with_toggled_optimizers():
    profile = StepProfile()
    fit_both(GAN, callbacks=lambda: [profile])
    assert len(set(profile.exports[4:])) == 1
    assert not profile.operators & MATRIX_PRODUCTS


def test_gradient_accumulation_and_clipping():
    fit_both(Classifier, loader(22), accumulate_grad_batches=2, gradient_clip_val=0.05)


def test_stochastic_weight_averaging_with_batch_norm():
    def build():
        model = Classifier()
        model.net.insert(1, nn.BatchNorm1d(10))
        return model

    fit_both(build, callbacks=lambda: [StochasticWeightAveraging(0.05, swa_epoch_start=2)], max_epochs=3)


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_exponential_moving_average():
    eager, model = fit_both(
        Classifier, loader(), loader(), callbacks=lambda: [pl.callbacks.EMAWeightAveraging(decay=0.5)]
    )
    torch.testing.assert_close(model.trainer.callback_metrics, eager.trainer.callback_metrics)


def test_freezing_and_unfreezing():
    class Thawing(Classifier):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch % 2 == 1)
            self.zero_grad()

    _, model = fit_both(Thawing, max_epochs=3)
    assert report(model).exports == 2


@pytest.mark.parametrize("hook", ["setup", "configure_model", "on_train_epoch_start"])
def test_a_replaced_child(hook):
    class Replacing(Classifier):
        def replace(self, *args, **kwargs):
            self.net = nn.Sequential(self.net, nn.Linear(3, 3))

    setattr(Replacing, hook, Replacing.replace)
    profile = StepProfile()
    models = seeded(Replacing), seeded(Replacing)
    start = weights(models[0].net)
    originals = [model.net for model in models]
    for strategy, model in zip(("auto", "ort"), models, strict=True):
        torch.manual_seed(0)
        trainer(strategy, max_epochs=2, callbacks=profile).fit(model, loader())

    assert_same_change(start, *map(weights, originals))
    assert_on_ort(models[1])
    assert not profile.operators & MATRIX_PRODUCTS


def test_a_registration_in_the_setup_hook_applies_and_is_exported_once():
    class Rounding(Classifier):
        def setup(self, stage):
            register_symbolic(torch.ops.aten.tanh)(lambda g, x: g.op("Round", x))

    model, x = Rounding(), dataset(4).tensors[0]
    try:
        predictions = [trainer("ort").predict(model, loader(4))[0] for _ in range(2)]
    finally:
        unregister_symbolic(torch.ops.aten.tanh)
    torch.testing.assert_close(predictions, [model.net[2](model.net[0](x).round())] * 2)
    assert report(model).exports == 1


@pytest.mark.slow
def test_the_tuner(tmp_path):
    class Tunable(Classifier):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return DataLoader(dataset(64), self.batch_size)

        val_dataloader = train_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    models, curves = (seeded(Tunable), seeded(Tunable)), []
    start = weights(models[0])
    for strategy, model in zip(("auto", "ort"), models, strict=True):
        run = trainer(strategy, default_root_dir=tmp_path)
        Tuner(run).scale_batch_size(model, max_trials=2)
        curves.append(Tuner(run).lr_find(model, min_lr=1e-3, max_lr=1, num_training=16).results["loss"])
        searched = report(model).ort_calls
        run.fit(model)

    torch.testing.assert_close(*map(torch.tensor, curves))
    assert (models[1].batch_size, models[1].lr) == (models[0].batch_size, models[0].lr) != (2, 0.1)
    assert_same_change(start, *map(weights, models))
    assert 0 < searched < report(models[1]).ort_calls


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 3e-2), ("bf16-true", 1e-1), ("64-true", 1e-10)])
def test_precision(precision, tolerance):
    dtype = {"bf16-true": torch.bfloat16, "64-true": torch.float64}.get(precision, torch.float32)
    fit_both(lambda: Classifier().to(dtype), precision=precision, tolerance=tolerance)


def test_a_model_from_torch_compile():
    def refuse(graph, inputs):
        raise AssertionError("ONNX Runtime should have taken this backend's place")

    eager, model = seeded(Classifier), seeded(Classifier)
    start = weights(eager)
    trainer("auto").fit(eager, loader())
    with pytest.warns(ORTWarning, match="torch.compile has no effect"):
        trainer("ort").fit(torch.compile(model, backend=refuse), loader())
    assert_same_change(start, weights(eager), weights(model))
    assert_on_ort(model)

    def with_compiled_child():
        model = Classifier()
        model.net = torch.compile(model.net, backend="eager")
        return model

    fit_both(with_compiled_child)


class Configured(Classifier):
    def train_dataloader(self):
        return loader()


def test_lightning_cli(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    config = tmp_path / "config.yaml"
    config.write_text("""
trainer:
  strategy:
    class_path: ort_strategy.ORTStrategy
    init_args:
      options:
        skip_check: DEVICE|EXECUTION_AGENT
        exclude: [net.0]
    dict_kwargs:
      find_unused_parameters: true
  callbacks:
    - class_path: ort_strategy.callbacks.ORTReport
""")
    defaults = {**QUIET, "max_epochs": 1}
    eager, named, configured = (
        LightningCLI(
            Configured,
            args=["fit", *args, f"--trainer.default_root_dir={tmp_path / str(index)}"],
            trainer_defaults=defaults,
            seed_everything_default=0,
        )
        for index, args in enumerate([[], ["--trainer.strategy", "ort"], ["--config", str(config)]])
    )
    for cli in (named, configured):
        assert_same_change(weights(seeded(Configured)), weights(eager.model), weights(cli.model))
        assert_on_ort(cli.model)
    skip_check = SkipCheck.DEVICE | SkipCheck.EXECUTION_AGENT
    assert configured.trainer.strategy.options == Options(skip_check=skip_check, exclude=("net.0",))


def test_the_class_serves_pytorch_lightning():
    class Old(ClassifierSteps, pytorch_lightning.LightningModule):
        pass

    fit_both(Old, strategy=ORTStrategy(), package=pytorch_lightning)


class Customised(ORTStrategy):
    pass


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
@pytest.mark.parametrize(("devices", "num_nodes"), [(1, 1), (2, 1), (1, 2)])
def test_the_strategy_is_what_auto_would_be(package, devices, num_nodes):
    auto = trainer("auto", package, devices=devices, num_nodes=num_nodes)
    run = trainer(Customised(Options(strict=True)), package, devices=devices, num_nodes=num_nodes)
    for strategy in (run.strategy, pickle.loads(pickle.dumps(run)).strategy):
        assert isinstance(strategy, Customised) and isinstance(strategy, type(auto.strategy))
        assert type(strategy.launcher) is type(auto.strategy.launcher)
        assert strategy.world_size == devices * num_nodes
        assert strategy.options.strict


def test_a_misspelt_argument_is_refused_on_one_device_too():
    with pytest.raises(TypeError, match="find_unused_params"):
        trainer(ORTStrategy(find_unused_params=True))


def test_a_device_with_no_provider_trains_in_torch_unless_it_is_xla(monkeypatch):
    class Unlogged(Classifier):
        def training_step(self, batch):
            return self.net(batch[0]).sum()

    def fit(device, strategy="ort"):
        run, model = trainer(strategy), Unlogged().to("meta")
        monkeypatch.setattr(run.strategy, "reduce", lambda tensor, **_: torch.tensor(4))  # The loader's length.
        monkeypatch.setattr(run.strategy, "_root_device", torch.device(device))
        monkeypatch.setattr(run.accelerator, "setup_device", lambda device: None)
        monkeypatch.setattr(run.strategy, "teardown", lambda: None)
        monkeypatch.setattr(run.strategy, "model_to_device", lambda: None)
        run.fit(model, loader())
        return run.global_step

    fallbacks._warn_once.cache_clear()
    with pytest.warns(ORTWarning, match="no provider for meta tensors"):
        assert fit("meta") == 4
    with pytest.raises(UnsupportedError, match=r"strict is set.*meta"):
        fit("meta", ORTStrategy({"strict": True}))
    with pytest.raises(UnsupportedError, match="XLA devices"):
        fit("xla")


@pytest.mark.parametrize(("moment", "graphs"), [(0.0, 2), (600.0, 0)])
def test_a_slow_export_is_announced_through_the_progress_bar(moment, graphs, monkeypatch):
    class Bar(pl.callbacks.TQDMProgressBar):
        def print(self, message):
            printed.append(message)

    printed = []
    monkeypatch.setattr(progress, "MOMENT", moment)
    trainer("ort", enable_progress_bar=True, callbacks=Bar()).fit(Classifier(), loader())
    assert [line.split()[0] for line in printed] == ["Exporting", "Exported"] * graphs
