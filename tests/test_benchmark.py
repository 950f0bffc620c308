"""The benchmark's own arithmetic and checks. Nothing here depends on how long anything takes."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    importlib.import_module("benchmarks.sections")
    return importlib.import_module("benchmarks")


def test_a_part_of_the_page_is_replaced_and_the_rest_kept(benchmarks, tmp_path, monkeypatch):
    path = tmp_path / "page.md"
    path.write_text("a\n<!-- x -->\nold\n<!-- end -->\nb\n<!-- y -->\nkept\n<!-- end -->\n")
    monkeypatch.setattr(benchmarks.page, "PAGE", path)
    benchmarks.page.write({"x": "new"}, "here")
    assert path.read_text() == "a\n<!-- x -->\nnew\n\nhere\n<!-- end -->\nb\n<!-- y -->\nkept\n<!-- end -->\n"
    with pytest.raises(ValueError, match="'z'"):
        benchmarks.page.write({"z": "new"}, "here")


def test_a_case_changes_only_the_sizes_that_it_names(benchmarks):
    model, [(tokens, _)] = benchmarks.cases.Case("gpt2", batch_factor=2, length=16, vocabulary=99, layers=1).build()
    assert (tokens.shape, model.net.lm_head.out_features, len(model.net.transformer.h)) == ((16, 16), 99, 1)
    model, [(tokens, _)] = benchmarks.cases.Case("gpt2").build()
    assert (tokens.shape, model.net.lm_head.out_features, len(model.net.transformer.h)) == ((8, 128), 8000, 3)


def test_speed_is_compared_round_by_round(benchmarks):
    eager, ort = (benchmarks.race.Result(0, rounds=rounds) for rounds in ([2, 4, 9], [1, 4, 3]))
    assert ort.speed_ratios(eager) == [2, 1, 3]
