"""Forks and signals. Each scenario is a real process, since the faults are hangs and crashes."""

import os
import signal
import sys
import threading

import pytest
import torch
from capture_kit import Net, Pair
from launching import run_python
from torch import nn
from torch.utils.data import DataLoader

from ort_strategy import ORTModule, report


def fork_and_exit():
    pair, flushes = Pair(Net()), torch.set_flush_denormal(True)
    pair.check()
    assert (torch.tensor(1e-40) * 2 == 0) == flushes  # The first session of a process would undo it.
    for batch in DataLoader(torch.randn(20, 4), batch_size=5, num_workers=2, multiprocessing_context="fork"):
        pair.check(batch)
    if (child := os.fork()) == 0:
        del pair
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    pair.check()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def run_in_a_forked_child():
    model, x = ORTModule(nn.Linear(300, 300)), torch.randn(300, 300)
    expected = model(x).detach().numpy()
    if (child := os.fork()) == 0:
        signal.alarm(60)  # It has none of the parent's workers, and must not wait for them.
        os._exit(7 if (model(x).detach().numpy() == expected).all() and report(model).ort_calls == 2 else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def interrupt_a_step():
    import lightning_kit as kit

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.

    class Interrupted(kit.Classifier):
        interrupt_at = 1

        def logits(self, x):
            if self.global_step == self.interrupt_at:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    self.net(x.repeat(50_000, 1)).sum().backward()
            return self.net(x)

    model, trainer = Interrupted(), kit.trainer("ort")
    with pytest.raises(SystemExit):
        trainer.fit(model, kit.loader())
    assert trainer.interrupted
    calls, model.interrupt_at = kit.assert_on_ort(model).ort_calls, None
    model.zero_grad()
    eager = kit.Classifier()
    eager.load_state_dict(start := kit.weights(model))
    for strategy, module in (("auto", eager), ("ort", model)):
        kit.trainer(strategy).fit(module, kit.loader())
    kit.assert_same_change(start, kit.weights(eager), kit.weights(model))
    assert kit.assert_on_ort(model).ort_calls > calls


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
@pytest.mark.parametrize(
    "scenario", [pytest.param(fork_and_exit, marks=pytest.mark.slow), run_in_a_forked_child, interrupt_a_step]
)
def test_the_model_is_usable_afterwards(scenario, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)  # The package must set it.
    run_python(__file__, scenario.__name__, cwd=tmp_path)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
