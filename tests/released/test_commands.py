"""The released commands and their flags."""

import argparse

import pytest
from capture_kit import Pair, mlp
from launching import run_python

from ort_strategy.cli import main  # An installed `ort-strategy` script imports this very name.


def test_doctor_runs_as_a_module_and_sees_the_kernels_switched_off(tmp_path):
    output = run_python(
        "-m", "ort_strategy.cli", "doctor", cwd=tmp_path, env={"ORT_STRATEGY_ISA": "none"}, succeeds=False
    )
    assert "ORT_STRATEGY_ISA switches the native kernels off" in " ".join(output.split())


def test_cache_shows_and_clears(cache_dir, tmp_path, monkeypatch, capsys):
    def stored():
        return [path for path in cache_dir.rglob("*") if path.is_file() and path.stat().st_size]

    Pair(mlp()).check()
    for arguments in (["cache"], ["cache", "show"]):
        assert main(arguments) == 0
        assert str(cache_dir) in capsys.readouterr().out
    monkeypatch.setenv("ORT_STRATEGY_CACHE_DIR", str(tmp_path))
    assert main(["cache", "clear"]) == 0
    assert stored()
    assert main(["cache", "clear", "--dir", str(cache_dir)]) == 0
    assert not stored()


@pytest.mark.parametrize(("flags", "steps"), [([], 25), (["--steps", "7"], 7)])
def test_bench_takes_steps_and_leaves_the_rest_to_the_script(flags, steps, monkeypatch):
    """It stops after parsing, since a run takes two fits in new processes."""

    class Parsed(Exception):
        pass

    def parse_only(parser, *args, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(*map(str, vars(parse(parser, *args)).values()))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    own = ["--steps", "99", "data"]
    with pytest.raises(Parsed) as parsed:
        main(["bench", *flags, __file__, *own])
    assert {str(steps), __file__, str(own)} <= set(parsed.value.args)
