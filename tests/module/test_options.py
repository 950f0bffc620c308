"""Settings are read as people type them."""

import dataclasses
import pickle
import warnings
from pathlib import Path

import pytest

from ort_strategy import DebugOptions, LogLevel, Options, SkipCheck
from ort_strategy.errors import ORTWarning
from ort_strategy.options import as_options

BOTH = SkipCheck.BUILD_GRADIENT | SkipCheck.EXECUTION_AGENT


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("skip_check", " 'build_gradient' , Execution-Agent ", BOTH),
        ("skip_check", "none", SkipCheck.NONE),
        ("strict", "YES", True),
        ("strict", '"0"', False),
        ("strict", "", False),
        ("capture", " Step", "step"),
        ("exclude", "head, layers.*.router|Norm", ("head", "layers.*.router", "Norm")),
        ("torch_rng", "1", True),
        ("memory_budget", " 0.5 ", 0.5),
        ("save_onnx", "'my graphs.zip'", Path("my graphs.zip")),
        ("cache_dir", "~/graphs", Path.home() / "graphs"),
        ("cache_dir", "", None),
    ],
)
def test_a_field_takes_text_directly_and_from_its_variable(name, text, value, monkeypatch):
    monkeypatch.delenv(f"ORT_STRATEGY_{name.upper()}", raising=False)
    assert getattr(Options(**{name: text}), name) == value
    monkeypatch.setenv(f"ORT_STRATEGY_{name.upper()}", text)
    assert getattr(Options(), name) == value


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("SKIPCHECK_POLICY", "SKIP_CHECK_BUILD_GRADIENT|skip_check_execution_agent", "skip_check", BOTH),
        ("SKIPCHECK_POLICY", "SKIP_CHECK_DISABLED", "skip_check", SkipCheck.NONE),
        ("FALLBACK_POLICY", "fallback_disable", "strict", True),
        ("FALLBACK_POLICY", "FALLBACK_UNSUPPORTED_DATA | FALLBACK_BAD_INITIALIZATION", "strict", False),
        ("MEMORY_OPT_LEVEL", "1", "memory_budget", 0.5),
        ("SAVE_ONNX_PATH", "graphs", "save_onnx", Path("graphs")),
        ("CACHE_DIR", "cache", "cache_dir", Path("cache")),
    ],
)
def test_ortmodules_variables(variable, text, name, value, monkeypatch):
    monkeypatch.delenv(f"ORT_STRATEGY_{name.upper()}", raising=False)
    monkeypatch.setenv(f"ORTMODULE_{variable}", text)
    with warnings.catch_warnings(action="error"):
        assert getattr(Options(), name) == value


def test_an_argument_beats_our_variable_which_beats_ortmodules(monkeypatch):
    monkeypatch.setenv("ORTMODULE_SKIPCHECK_POLICY", "SKIP_CHECK_DEVICE")
    monkeypatch.setenv("ORT_STRATEGY_SKIP_CHECK", "build_gradient")
    assert Options().skip_check == SkipCheck.BUILD_GRADIENT
    assert Options(skip_check=SkipCheck.NONE).skip_check == SkipCheck.NONE


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("ORTMODULE_SKIPCHECK_POLICY", "SKIP_CHECK_DEVISE", "'SKIP_CHECK_DEVISE'.*SKIP_CHECK_DEVICE"),
        ("ORTMODULE_FALLBACK_POLICY", "never", "'never'.*FALLBACK_DISABLE"),
        ("ORTMODULE_LOG_LEVEL", "loud", "'loud'.*VERBOSE"),
        ("ORT_STRATEGY_STRICT", "maybe", "'maybe'.*true"),
        ("ORT_STRATEGY_CAPTURE", "all", "'all'.*modules, step"),
        ("ORT_STRATEGY_MEMORY_BUDGET", "50%", "from 0 to 1"),
        ("ORT_STRATEGY_MEMORY_BUDGET", "nan", "from 0 to 1"),
    ],
)
def test_a_wrong_word_is_named_with_the_right_ones(variable, text, message, monkeypatch):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable}.*{message}"):
        Options(), DebugOptions()


def test_another_ortmodule_variable_warns_once(monkeypatch):
    monkeypatch.setenv("ORTMODULE_ONNX_OPSET_VERSION", "14")
    with pytest.warns(ORTWarning, match="ORTMODULE_ONNX_OPSET_VERSION has no effect") as caught:
        Options(), Options()
    assert len(caught) == 1


def test_options_are_frozen_values():
    options = as_options({"skip_check": ["device", SkipCheck.BUILD_GRADIENT], "exclude": ["a", "b"]})
    assert options == Options(skip_check=SkipCheck.DEVICE | SkipCheck.BUILD_GRADIENT, exclude=("a", "b"))
    assert hash(pickle.loads(pickle.dumps(options))) == hash(options)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.strict = True
    with pytest.raises(ValueError, match=r"'stricter'.*strict"):
        as_options({"stricter": True})
    assert DebugOptions(log_level="info").log_level is LogLevel.INFO
