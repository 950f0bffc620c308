"""The peak of resident memory above the built model's, each in a process of its own."""

import sys

import pytest
from launching import TESTS, run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the limits were set on Linux")]

SCRIPT = """
import os, sys
if os.fork():  # A program inherits the peak of the one that started it. A forked child does not.
    sys.exit(os.wait()[1] != 0)

import torch
torch.optim.SGD([torch.ones(1)])  # As in any training script. It imports Dynamo, on both sides.

import ort_strategy
from benchmarks import worker
from benchmarks.cases import Case
from benchmarks.contenders import EAGER, Contender

worker.start(Case({case}), {contender})
print(worker.added_bytes() if {contender} == EAGER or ort_strategy.report().ort_calls else "ORT did not run")
"""


def run_script(script, *arguments, **keywords):
    """Its last line. The checkout comes last on its path, where it hides no installed kernels."""
    prelude = f"import sys; sys.path.append({str(TESTS.parent)!r})"
    return run_python("-P", "-c", prelude + script, *arguments, cwd=TESTS, **keywords).splitlines()[-1]


def peak(case, **options):
    contender = f"Contender('ORT', {options})" if options else "EAGER"
    return int(run_script(SCRIPT.format(case=case, contender=contender)))


def test_a_large_vocabulary_needs_far_less_than_in_eager():
    case = "'gpt2', vocabulary=50_000"
    assert peak(case, memory_budget=1) < 0.7 * peak(case)


def test_a_budget_lowers_the_peak():
    whole, half = (peak("'gpt2', layers=6, batch_factor=4, vocabulary=500", memory_budget=x) for x in (1, 0.5))
    assert half < 0.85 * whole


def test_a_small_model_needs_at_most_100_megabytes_more_than_in_eager():
    assert peak("'mlp'", memory_budget=1) < peak("'mlp'") + 100e6


CAPPED = """
import resource, sys
import psutil, torch
import ort_strategy
from benchmarks.cases import Case

model, batches = Case("gpt2", layers=6, batch_factor=4).build()
optimizer = torch.optim.AdamW(model.parameters())
on_ort, allowance = sys.argv[1] == "ort", int(sys.argv[2])
start = psutil.Process().memory_info().vms
if allowance:
    resource.setrlimit(resource.RLIMIT_AS, (start + allowance, resource.RLIM_INFINITY))
model = ort_strategy.ORTModule(model, {"strict": True}) if on_ort else model
for batch in batches * 2:
    model(*batch)[0].backward()
    optimizer.step()
    optimizer.zero_grad()
assert not on_ort or ort_strategy.report().ort_calls
print(next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmPeak")) - start)
"""


def test_a_job_fits_under_the_cap_that_eager_needs_and_says_so_if_it_does_not():
    def run(side, allowance, **keywords):
        return run_script(CAPPED, side, allowance, **keywords)

    needed = int(run("eager", 0))
    assert int(run("ort", needed)) <= needed
    assert "can't allocate memory" in run("ort", needed // 3, succeeds=False)


def test_prefaulting_does_not_raise_the_peak(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_FORCE_DISABLE_CACHES", "1")  # Both start cold.
    script = SCRIPT.format(case="'bert', layers=20, vocabulary=500", contender="Contender('ORT', {})")
    switched_off = "from ort_strategy.runtime import prefaulting\nprefaulting._first_forward.acquire()\nworker.start("
    assert int(run_script(script)) < 1.05 * int(run_script(script.replace("worker.start(", switched_off)))


def test_under_a_cap_the_arena_takes_little_more_address_space_than_it_uses():
    script = """
import resource, psutil
from ort_strategy.runtime import arena, prefaulting
import onnx

resource.setrlimit(resource.RLIMIT_AS, (2**46, resource.RLIM_INFINITY))
arena.share_arena()
session = arena.plain_session(onnx.parser.parse_model(prefaulting._PIECE).SerializeToString())
start = psutil.Process().memory_info().vms
held = [session.run_with_ort_values(None, {}) for _ in range(12)]
print((psutil.Process().memory_info().vms - start) / (len(held) * prefaulting._PIECE_BYTES))
"""
    assert 0.8 < float(run_script(script)) < 1.2
