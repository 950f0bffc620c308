"""Files that the first release saved still load, with their settings, and train on ONNX Runtime as eager does."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from capture_kit import assert_on_ort, products_in_torch, step
from launching import run_python

import ort_strategy

FILES = Path(__file__).with_name("format_1")


def settings_of(model):
    """Where a module keeps them is its own affair, so they are picked out of its pickle."""
    found = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value):
            found[type(value)] = value

    Finder(io.BytesIO()).dump(model)
    return found[ort_strategy.Options], found[ort_strategy.DebugOptions]


def assert_trains_as_eager(model, eager, forward):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, eager)]
    for x in torch.randn(3, 5, 4):
        for optimizer, call in zip(optimizers, (model, forward), strict=True):
            optimizer.zero_grad()
            call(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert_on_ort(model)
    assert products_in_torch(lambda: step(model, x)) == 0


def test_a_module_that_was_saved_with_no_settings(tmp_path, monkeypatch):
    """Its script imported only ORTModule, so it names `ort_strategy.options.*` and `ort_strategy.debug.*`."""
    monkeypatch.delenv("ORT_STRATEGY_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # The file says to use the user's own cache.
    model = torch.load(FILES / "plain_module.pt", weights_only=False)
    assert type(model) is ort_strategy.ORTModule
    assert settings_of(model) == (ort_strategy.Options(), ort_strategy.DebugOptions())
    eager = copy.deepcopy(model.module)
    assert_trains_as_eager(model, eager, eager)


def train_the_saved_module():
    model = torch.load(FILES / "module.pt", weights_only=False)
    # Comparing reads every field, so one that was added since must have its default here too.
    assert settings_of(model) == (
        ort_strategy.Options(
            skip_check=ort_strategy.SkipCheck.DEVICE | ort_strategy.SkipCheck.BUILD_GRADIENT,
            strict=True,
            capture="step",
            exclude=("gate",),
            torch_rng=True,
            memory_budget=0.5,
            save_onnx=Path("graphs"),
            cache_dir=Path("cache"),
        ),
        ort_strategy.DebugOptions(ort_strategy.LogLevel.INFO, save_onnx=True, onnx_prefix="saved"),
    )
    eager = copy.deepcopy(model.module)
    assert_trains_as_eager(model, eager, eager.in_plain_torch)
    found = ort_strategy.report(model)
    assert any(fallback.source == "gate" for fallback in found.fallbacks), str(found)
    assert any("Halve" in each.reason for each in found.graph_breaks), str(found)
    assert any(b"Softsign" in file.read_bytes() for file in Path("graphs").glob("saved*.onnx"))


def test_a_module_with_settings_and_registrations(tmp_path):
    """In a new process, because its gradient cannot be unregistered, and would change every later export."""
    assert "ort-strategy: exporting" in run_python(__file__, cwd=tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_whose_hyperparameters_hold_options(tmp_path, monkeypatch):
    import lightning_kit as kit  # Here, so that the process above need not load Lightning.
    from released_kit import Regressor

    monkeypatch.delenv("ORT_STRATEGY_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = FILES / "lightning.ckpt"
    # Lightning loads only weights, and the classes that the user allows.
    with torch.serialization.safe_globals([ort_strategy.Options, ort_strategy.SkipCheck]):
        eager, model = (Regressor.load_from_checkpoint(path) for _ in range(2))
        start, options = kit.weights(model), model.hparams.options
        assert options == ort_strategy.Options(
            skip_check=ort_strategy.SkipCheck.EXECUTION_AGENT, strict=True, capture="step", memory_budget=0.25
        )
        profile = kit.StepProfile()
        kit.trainer("auto", max_epochs=2).fit(eager, ckpt_path=path)
        kit.trainer(ort_strategy.ORTStrategy(options), max_epochs=2, callbacks=profile).fit(model, ckpt_path=path)
    assert model.global_step == 6
    kit.assert_same_change(start, kit.weights(eager), kit.weights(model))
    kit.assert_on_ort(model)
    assert profile.operators and not profile.operators & kit.MATRIX_PRODUCTS


if __name__ == "__main__":
    train_the_saved_module()
