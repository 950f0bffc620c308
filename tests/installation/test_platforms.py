"""The Python side on a system without the calls of Linux. The kernels themselves run there in .ci/test-on."""

import os
from pathlib import Path

import pytest
from kernel_use import needs_kernels
from launching import run_python

from ort_strategy.compiler.cache.folder import CacheError, Folder
from ort_strategy.runtime import native

# Torch and the standard library are Linux's here, so they are imported before the calls go.
WITHOUT_POSIX = """
import concurrent.futures.thread, ctypes, mmap, os, signal, sys, warnings
import torch, torch._dynamo, torch._functorch.aot_autograd, torch._inductor.compile_fx, onnxruntime, filelock

assert "ort_strategy.backends" not in sys.modules
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
for module, prefixes in [
    (os, ("fork", "register_at_fork", "geteuid", "getuid", "killpg", "sched_", "sysconf", "RTLD_")),
    (mmap, ("MADV_", "MAP_", "PROT_")),
    (signal, ("SIGKILL", "SIGALRM", "alarm")),
]:
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)

find, found = ctypes.CDLL.__getitem__, set()
def find_unless_of_linux(library, name):
    if name in ("GOMP_parallel", "madvise"):
        raise AttributeError(name)
    found.add(name)
    return find(library, name)
ctypes.CDLL.__getitem__ = find_unless_of_linux

from capture_kit import Pair
from torch import nn
from ort_strategy import cli, report
from ort_strategy.errors import ORTWarning

warnings.simplefilter("error", ORTWarning)
torch.set_num_threads(3)
pair = Pair(nn.Sequential(nn.Linear(200, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 7)))
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (pair.eager, pair.ort)]
for _ in range(3):
    pair.check(torch.randn(300, 200))
    for optimizer in optimizers:
        optimizer.step()
assert report().ort_calls == 6
assert "ort_strategy_lend_loop" in found
"""


@needs_kernels
def test_training_needs_no_call_that_windows_or_macos_lacks(tmp_path: Path, cache_dir: Path) -> None:
    run_python("-c", WITHOUT_POSIX, cwd=tmp_path, env={"HOME": str(cache_dir.parent)})
    assert list(cache_dir.glob("*.plan"))


def test_without_owners_the_cache_must_be_in_the_users_profile(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delattr(os, "geteuid", raising=False)
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "user")
    inside, outside = Folder(tmp_path / "user" / "cache"), Folder(tmp_path / "user" / ".." / "shared")
    inside.write("a" * 32, "b" * 8, b"plan")
    assert [inside.read(file) for file in inside.files()] == [b"plan"]
    with pytest.raises(CacheError, match="is outside"):
        outside.write("a" * 32, "b" * 8, b"plan")


@pytest.mark.parametrize(("wanted", "chosen"), [("", "neon"), ("neon", "neon"), ("portable", "portable")])
def test_an_arm_install_takes_neon_unless_told(monkeypatch: pytest.MonkeyPatch, wanted: str, chosen: str) -> None:
    built = {name: Path(name) for name in ("kernels_portable", "kernels_neon")}
    monkeypatch.setattr(native, "installed_library", built.get)
    monkeypatch.setenv("ORT_STRATEGY_ISA", wanted)
    assert native.kernel_library.__wrapped__() == native.KernelLibrary(built[f"kernels_{chosen}"], chosen)
