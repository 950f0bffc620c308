"""The released variables, their words, and the defaults without them. test_commands.py has ORT_STRATEGY_ISA."""

import os
from pathlib import Path

import pytest

from ort_strategy import DebugOptions, LogLevel, Options, SkipCheck

pytestmark = pytest.mark.filterwarnings("error")  # A variable that is no longer read would only warn.

DEFAULTS = {
    "skip_check": SkipCheck.NONE,
    "strict": False,
    "capture": "modules",
    "exclude": (),
    "torch_rng": False,
    "memory_budget": 1.0,
    "save_onnx": None,
    "cache_dir": None,
}


@pytest.fixture(autouse=True)
def _no_variables(cache_dir, monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("ORT_STRATEGY_", "ORTMODULE_")):
            monkeypatch.delenv(variable)


def released_fields():
    options = Options()
    return {name: getattr(options, name) for name in DEFAULTS}


def test_the_defaults():
    assert released_fields() == DEFAULTS
    assert DebugOptions().log_level is LogLevel.WARNING


@pytest.mark.parametrize(
    ("setting", "changed"),
    [
        ("ORT_STRATEGY_SKIP_CHECK=device,build_gradient", {"skip_check": SkipCheck.DEVICE | SkipCheck.BUILD_GRADIENT}),
        ("ORT_STRATEGY_STRICT=1", {"strict": True}),
        ("ORT_STRATEGY_CAPTURE=step", {"capture": "step"}),
        ("ORT_STRATEGY_EXCLUDE=head,layers.*.router", {"exclude": ("head", "layers.*.router")}),
        ("ORT_STRATEGY_TORCH_RNG=true", {"torch_rng": True}),
        ("ORT_STRATEGY_MEMORY_BUDGET=0.3", {"memory_budget": 0.3}),
        ("ORT_STRATEGY_SAVE_ONNX=graphs.zip", {"save_onnx": Path("graphs.zip")}),
        ("ORT_STRATEGY_CACHE_DIR=cache", {"cache_dir": Path("cache")}),
        ("ORTMODULE_SKIPCHECK_POLICY=SKIP_CHECK_DISABLED", {}),
        ("ORTMODULE_SKIPCHECK_POLICY=SKIP_CHECK_DEVICE", {"skip_check": SkipCheck.DEVICE}),
        ("ORTMODULE_SKIPCHECK_POLICY=SKIP_CHECK_BUILD_GRADIENT", {"skip_check": SkipCheck.BUILD_GRADIENT}),
        ("ORTMODULE_SKIPCHECK_POLICY=SKIP_CHECK_EXECUTION_AGENT", {"skip_check": SkipCheck.EXECUTION_AGENT}),
        ("ORTMODULE_FALLBACK_POLICY=FALLBACK_DISABLE", {"strict": True}),
        ("ORTMODULE_FALLBACK_POLICY=FALLBACK_FORCE_TORCH_FORWARD", {"exclude": ("*",)}),
        ("ORTMODULE_FALLBACK_POLICY=FALLBACK_UNSUPPORTED_DEVICE|FALLBACK_UNSUPPORTED_DATA", {}),
        ("ORTMODULE_FALLBACK_POLICY=FALLBACK_UNSUPPORTED_TORCH_MODEL|FALLBACK_UNSUPPORTED_ONNX_MODEL", {}),
        ("ORTMODULE_FALLBACK_POLICY=FALLBACK_BAD_INITIALIZATION", {}),
        ("ORTMODULE_MEMORY_OPT_LEVEL=0", {}),
        ("ORTMODULE_MEMORY_OPT_LEVEL=1", {"memory_budget": 0.5}),
        ("ORTMODULE_MEMORY_OPT_LEVEL=2", {"memory_budget": 0.25}),
        ("ORTMODULE_SAVE_ONNX_PATH=graphs", {"save_onnx": Path("graphs")}),
        ("ORTMODULE_CACHE_DIR=cache", {"cache_dir": Path("cache")}),
    ],
)
def test_a_variable_sets_its_field_and_no_other(setting, changed, monkeypatch):
    monkeypatch.setenv(*setting.split("="))
    assert released_fields() == DEFAULTS | changed


@pytest.mark.parametrize("word", ["VERBOSE", "DEVINFO", "INFO", "WARNING", "ERROR", "FATAL"])
def test_the_log_level(word, monkeypatch):
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", word)
    assert DebugOptions().log_level is LogLevel[word]
    assert released_fields() == DEFAULTS
