"""The hook that makes `strategy="ort"` work with no import."""

import importlib
import subprocess
import sys
from importlib.machinery import SourceFileLoader

import pytest
from launching import run_script

from ort_strategy.integrations import autoload


def test_the_name_works_with_no_import(tmp_path):
    run_script("no_import.py", cwd=tmp_path)


def test_the_hook_imports_only_the_standard_library():
    code = """
import sys
before = set(sys.modules)
from ort_strategy.integrations.autoload import install
install()
print(*sorted(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["ort_strategy", "ort_strategy.integrations", "ort_strategy.integrations.autoload"]


def test_a_fault_in_the_hook_does_not_reach_torch(monkeypatch):
    calls = []

    def fail(name, listener):
        calls.append(name)
        raise RuntimeError

    monkeypatch.setattr(autoload, "when_imported", fail)
    autoload.install()
    assert calls


@pytest.fixture
def watched(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield "watched"
    sys.modules.pop("watched", None)


def test_a_listener_gets_the_finished_module_and_leaves_no_trace(watched):
    seen = []
    autoload.when_imported(watched, lambda module: seen.append(module.VALUE))
    assert not seen
    module = importlib.import_module(watched)
    autoload.when_imported(watched, lambda module: seen.append(-module.VALUE))
    assert seen == [1, -1]
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


def test_an_unknown_lightning_still_imports(watched):
    autoload.when_imported(watched, lambda module: module.StrategyRegistry)
    with pytest.warns(UserWarning, match="could not add itself to watched"):
        assert importlib.import_module(watched).VALUE == 1
