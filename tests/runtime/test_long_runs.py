"""What only shows over many steps, or between them."""

import gc
import mmap
import random
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from capture_kit import Pair, step
from launching import run_python
from lightning_kit import Classifier, loader, trainer
from torch import nn

from ort_strategy import ORTModule, SkipCheck, report
from ort_strategy.garbage import lasting_objects
from ort_strategy.runtime import arena, session

STATM = Path("/proc/self/statm")


def resident_megabytes():
    return int(STATM.read_text().split()[1]) * mmap.PAGESIZE / 1e6


@pytest.fixture
def own_arena(monkeypatch):
    """Neither the calls nor the dead models of earlier tests make it shrink."""
    if not STATM.exists():
        pytest.skip("reads Linux's count of resident pages")
    gc.collect()
    monkeypatch.setattr(arena, "_peak_of_all_graphs", arena._Peak())


def wide():
    return nn.Sequential(nn.Linear(4, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 3))


def new_sessions(function):
    before = set(session._live)
    function()
    return weakref.WeakSet(set(session._live) - before)


@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's count of resident pages")
@pytest.mark.slow
def test_memory_levels_off_kept_tensors_stay_and_deleting_frees():
    model, choice, kept = ORTModule(wide()), random.Random(0), []

    def train(model, steps):
        for number in range(steps):
            output = model(torch.randn(100 + 4 * choice.randrange(50), 4))
            if number % 7:
                output.square().mean().backward()
            kept.append((output.detach(), output.detach().clone()))

    sessions = new_sessions(lambda model=model: train(model, 500))
    settled = resident_megabytes()
    train(model, 1500)
    # What is kept takes 8 MB. One leaked activation a step would take 600.
    assert resident_megabytes() - settled < 40
    assert all(torch.equal(*pair) for pair in kept)
    assert (report(model).exports, len(sessions)) == (1, 2)

    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert (weight(), len(sessions)) == (None, 0)
    assert all(torch.equal(*pair) for pair in kept)


def test_two_threads_train_one_model():
    pair = Pair(wide())

    def gradients(model, x):
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    inputs = [torch.randn(20 + rows, 4) for rows in range(60)]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda x: gradients(pair.ort, x), inputs))
    torch.testing.assert_close(actual, [gradients(pair.eager, x) for x in inputs])
    assert pair.report.ort_calls >= len(inputs)


def test_no_cpu_is_burnt_between_calls():
    model, x = ORTModule(wide()), torch.randn(2000, 4)
    model(x)
    time.sleep(0.3)  # torch's own workers spin for a while.
    model(x)
    start = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - start < 0.02  # A worker that spins takes about 0.14.
    assert report(model).ort_calls == 2


@pytest.mark.parametrize(("skip_check", "follows"), [(SkipCheck.NONE, True), (SkipCheck.EXECUTION_AGENT, False)])
def test_sessions_follow_torchs_thread_count(skip_check, follows):
    pair, threads = Pair(wide(), skip_check=skip_check), torch.get_num_threads()
    assert {each.threads for each in new_sessions(lambda: step(pair.ort, torch.randn(9, 4)))} == {threads}
    torch.set_num_threads(threads + 1)
    try:
        assert {each.threads for each in new_sessions(pair.check)} == ({threads + 1} if follows else set())
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("skipped", [False, True])
def test_the_device_is_checked_unless_that_is_waived(skipped):
    pair = Pair(wide(), skip_check=SkipCheck.DEVICE if skipped else SkipCheck.NONE)
    pair.check()
    # Guards see the inputs of forward. What a hook hands to backward reaches a session unseen.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x.to("meta")):
        loss = pair.ort(torch.randn(5, 4)).sum()
    with pytest.raises((RuntimeError, BufferError)) as caught:
        loss.backward()
    assert ("was exported for cpu" in str(caught.value)) != skipped


def test_running_out_of_memory_is_recognised_and_survived():
    from lightning.pytorch.utilities.memory import is_oom_error

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            return (x @ self.weight) @ x.T

    pair = Pair(Outer())
    pair.check(torch.randn(5, 4))
    with pytest.raises(RuntimeError) as caught:
        pair.ort(torch.zeros(10_000_000, 4))  # The result would take 400 TB, more than an address space holds.
    assert is_oom_error(caught.value)
    pair.check(torch.randn(6, 4))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_outsized_result_gives_its_pages_back_only_when_its_last_view_dies():
    pair, x = Pair(nn.Linear(4, 20_000)), torch.randn(1000, 4)
    for _ in range(2):
        result = pair.ort(x)
        rows, size = result.detach()[-300:], result.nbytes / 1e6
        del result
        pair.ort(-x)
        torch.testing.assert_close(rows, pair.eager(x[-300:]))
        before = resident_megabytes()
        del rows
        assert before - resident_megabytes() > 0.9 * size
    assert pair.report.ort_calls == 4


@pytest.mark.slow
@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's counts of pages and threads")
def test_a_sweep_of_models_ends_with_the_threads_and_memory_of_one():
    def after(widths):
        for width in widths:
            model = ORTModule(nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 3)))
            step(model, torch.randn(50, 4))
            assert report(model).ort_calls == 2
        del model
        gc.collect()
        return len(list(Path("/proc/self/task").iterdir())), len(session._live), resident_megabytes()

    (*counts, memory), (*later_counts, later_memory) = after([500, 501]), after(range(502, 552))
    assert later_counts == counts
    assert later_memory - memory < 15


def test_a_fit_gives_its_activations_memory_back(own_arena):
    class Wide(Classifier):
        def logits(self, x):
            return self.net(x.repeat(400_000, 1)).view(-1, len(x), 3).mean(0)

        def on_train_end(self):
            self.resident = resident_megabytes()

    trainer("ort").fit(model := Wide(), loader())
    assert model.resident - resident_megabytes() > 100
    assert report(model).ort_calls > 0


def test_the_memory_of_an_outsized_batch_goes_back_once_it_lies_well_behind(own_arena):
    model = ORTModule(wide())

    def after(calls, rows):
        for _ in range(calls):
            model(torch.randn(rows, 4)).sum().backward()
            model.zero_grad()
        return resident_megabytes()

    after(1, 50)
    after(1, 200_000)  # Each of its activations takes 400 MB.
    assert after(15, 50) - after(10, 50) > 300
    assert (report(model).exports, report(model).ort_calls > 0) == (1, True)


def test_the_memory_of_an_outsized_evaluation_goes_back_during_training(own_arena):
    model = ORTModule(wide())
    step(model, torch.randn(50, 4))
    with torch.no_grad():
        model(torch.randn(200_000, 4))
    before = resident_megabytes()
    for _ in range(25):
        step(model, torch.randn(50, 4))
    assert before - resident_megabytes() > 300
    assert (report(model).exports, report(model).ort_calls > 0) == (2, True)


def test_the_memory_of_activations_goes_back_with_their_model(own_arena):
    model = ORTModule(wide())
    model(torch.randn(200_000, 4)).sum().backward()
    model.zero_grad()
    assert report(model).ort_calls > 0
    before = resident_megabytes()
    del model
    gc.collect()
    assert before - resident_megabytes() > 300


def test_a_large_call_in_every_step_soon_keeps_its_memory(monkeypatch):
    shrunk_in, peak = [], arena._Peak()
    monkeypatch.setattr(arena, "_shrink_if_shared", lambda: shrunk_in.append(number))
    for number in range(10):  # noqa: B007
        for size in (1000, *[1] * 100):
            peak.note(size)
    assert shrunk_in == [0, 1, 2]


@pytest.mark.slow
def test_an_export_leaves_no_garbage(tmp_path):
    """In a process of its own, where no other test's objects can die meanwhile."""
    script = """
import gc, torch
from ort_strategy import ORTModule, report

def export(width):
    model = ORTModule(torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.GELU(), torch.nn.Linear(width, 3)))
    model(torch.randn(5, 4)).sum().backward()
    assert report(model).ort_calls == 2
    return model

first = export(8)
gc.collect()
second = export(9)
print(gc.collect())
"""
    assert int(run_python("-c", script, cwd=tmp_path).splitlines()[-1]) < 500


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_import_leaves_the_collector_as_the_user_set_it(is_enabled, is_frozen):
    gc.unfreeze()
    (gc.enable if is_enabled else gc.disable)()
    if is_frozen:
        gc.freeze()
    try:
        with lasting_objects():
            pass
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == (is_enabled, is_frozen)
    finally:
        gc.unfreeze()
        gc.enable()
