"""The pages for the first forward's activations are mapped while it is compiled."""

import functools
import sys
import threading

import pytest
import torch
from capture_kit import Net, Pair
from launching import TESTS, run_python

from ort_strategy.compiler import plans
from ort_strategy.runtime import prefaulting


def test_the_size_is_that_of_the_first_batchs_activations(monkeypatch):
    monkeypatch.setattr(plans, "start_prefaulting", (sizes := []).append)
    Pair(Net()).check(torch.randn(11, 4))
    assert sizes == [11 * 8 * 4]


def test_a_later_forward_has_none_mapped_for_it(monkeypatch):
    monkeypatch.setattr(prefaulting, "_first_forward", threading.Lock())
    prefaulting.start_prefaulting(0)
    assert not prefaulting.start_prefaulting(2**26)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the resident memory")
@pytest.mark.parametrize("in_torch", [False, True])
def test_the_pages_stay_only_if_the_arena_will_use_them(in_torch):
    script = f"""
import psutil, torch
from capture_kit import Net
from ort_strategy import ORTModule
from ort_strategy.runtime import arena, function, prefaulting

def train(*_):
    [thread.join() for thread in prefaulting._threads]
    held = psutil.Process().memory_info().rss
    arena.shrink_arena()
    raise SystemExit(print("MiB", (held - psutil.Process().memory_info().rss) // 2**20))

function.Runner.train = train
ORTModule(Net(lambda _, x: torch.special.i0e(x) if {in_torch} else x))(torch.randn(2**22, 4))
"""
    held = int(run_python("-c", script, cwd=TESTS).split()[-1])
    # Of the 128 MiB, one piece lies in the arena's first region, which is never given back.
    assert held <= 0 if in_torch else 112 <= held < 124


def test_an_interrupted_export_stops_it_and_gives_the_pages_back(monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(plans.Plans, "_load", fail)
    monkeypatch.setattr(plans, "start_prefaulting", lambda size: True)
    calls = []
    for name in ("stop_prefaulting", "shrink_arena"):
        monkeypatch.setattr(plans, name, functools.partial(calls.append, name))
    with pytest.raises(KeyboardInterrupt):
        Pair(Net()).check()
    assert calls == ["stop_prefaulting", "shrink_arena"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_none_are_mapped_under_a_cap(limit, monkeypatch):
    import resource

    monkeypatch.setattr(prefaulting, "_first_forward", threading.Lock())
    soft, hard = resource.getrlimit(limit := getattr(resource, limit))
    resource.setrlimit(limit, (2**46, hard))
    try:
        assert not prefaulting.start_prefaulting(2**26)
    finally:
        resource.setrlimit(limit, (soft, hard))
