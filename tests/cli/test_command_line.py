"""`ort-strategy doctor` and `ort-strategy bench`."""

import re
import subprocess
import sys
from importlib import metadata

import pytest

from ort_strategy.cli import doctor, main
from ort_strategy.cli.bench import BenchError, Comparison
from ort_strategy.cli.measurement import Measurement
from ort_strategy.runtime.native import kernel_library


def test_doctor_lists_the_installation(capsys):
    library = kernel_library()
    assert main(["doctor"]) == (library is None)
    output = capsys.readouterr().out
    assert re.search(rf"^torch +{re.escape(metadata.version('torch'))}$", output, re.MULTILINE)
    assert re.search(r"^providers .*CPUExecutionProvider", output, re.MULTILINE)
    assert re.search(rf"^native kernels +{library.isa if library else ''}", output, re.MULTILINE)
    assert re.search(r"^CUDA path +untested on hardware", output, re.MULTILINE)


def test_doctor_runs_where_torch_does_not_load():
    script = "import sys; sys.modules['torch'] = None; from ort_strategy.cli import main; main(['doctor'])"
    assert "native kernels" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.slow
def test_doctor_says_why_a_gpu_would_go_unused(monkeypatch, capsys):
    one_gpu = "import torch; torch.cuda.device_count = torch.cuda.is_available = lambda: 1"
    unfit = """
from types import SimpleNamespace
from ort_strategy.backends.cuda import nvrtc, provider
torch.cuda.get_device_properties = lambda _: SimpleNamespace(name="X1", major=9, minor=0, multi_processor_count=1)
provider.installed_library = lambda name: None
nvrtc.compile_kernel = lambda *_: __import__("absent")
"""
    monkeypatch.setattr(doctor, "_CUDA_PROBE", one_gpu + unfit + doctor._CUDA_PROBE)
    monkeypatch.setattr(doctor, "_installed", lambda installed=doctor._installed: installed() | {"torch": "2.99.0"})
    assert main(["doctor"]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "GPUs X1" in output
    assert re.search(r"would train in torch, because .*\. Cure: ", output)
    assert re.search(r"NVRTC cannot be used \(No module named 'absent'\).* Cure: pip install \"cuda-bindings", output)
    assert "torch 2.99.0 is not among the tested releases" in output


def test_doctor_gives_each_problem_its_cure(tmp_path, monkeypatch, capsys):
    for name in ("onnxruntime", "onnxruntime_openvino", "onnxruntime_extensions"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    monkeypatch.setattr(doctor, "kernel_library", lambda: None)
    monkeypatch.setattr(doctor, "usable_libraries", list)

    assert main(["doctor"]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert output.count("Problem:") == output.count("Cure:") == 4
    assert re.search(r"overwrite each other's files\. Cure: pip uninstall -y \S+ \S+ && pip install", output)
    assert "extensions" not in output
    assert "does not load: ImportError: undefined symbol" in output
    assert "were not built" in output and "unset TORCH_DEVICE_BACKEND_AUTOLOAD" in output


def test_the_arithmetic_of_bench():
    eager = Measurement(steps=[2.0, 1.0, 1.0, 1.0, 1.0], other_seconds=1.0)
    ort = Measurement(steps=[11.5, 0.5, 0.5, 4.5, 0.5], exporting_steps=[0, 3], other_seconds=3.25)
    comparison = Comparison.of(eager, ort)
    assert comparison == Comparison(eager_step=1.0, ort_step=0.5, start_up=16.25, steady_steps=2)
    assert "at step 33" in str(comparison)
    assert "never" in str(Comparison(eager_step=1.0, ort_step=1.1, start_up=5.0, steady_steps=2))
    with pytest.raises(BenchError, match="none of the 3 training steps was steady"):
        Comparison.of(eager, Measurement(steps=[1.0] * 3, exporting_steps=[0, 2]))


SCRIPT = """
import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from neighbour import WIDTH

assert sys.argv[1:] == ["--steps", "1000"]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, 1)

    def training_step(self, batch):
        self.log("size", 1.0)
        self.trainer.save_checkpoint("by_hand.ckpt")
        return self.layer(batch).square().mean()

    def configure_callbacks(self):
        return ModelCheckpoint("checkpoints", every_n_train_steps=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = L.Trainer(max_steps=1000, logger=CSVLogger("logs"), callbacks=LearningRateMonitor(), log_every_n_steps=1)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, WIDTH), batch_size=4))
torch.save(trainer.model.state_dict(), "final.pt")
"""


@pytest.mark.slow
def test_bench_times_an_unchanged_script_and_writes_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("WIDTH = 3")
    monkeypatch.chdir(tmp_path)

    assert main(["bench", "--steps", "6", "train.py", "--steps", "1000"]) == 0, capsys.readouterr().err
    output = capsys.readouterr().out
    assert "session runs: 12" in output and "mean of 4 steps" in output
    assert all(label in output for label in ("without ORT", "with ORT", "Start-up cost", "Pays off"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["neighbour.py", "train.py"]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "message"), [("1 / 0", "ZeroDivisionError"), ("pass", "without calling Lightning's")])
def test_bench_says_why_a_script_gave_nothing(code, message, tmp_path, capsys):
    (tmp_path / "train.py").write_text(code)
    assert main(["bench", str(tmp_path / "train.py")]) == 1
    assert message in capsys.readouterr().err


LOOP = """
import torch
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{}
for _ in range(10**9):
    helper.backward(model(torch.randn(4, 3)).square().mean())
    optimizer.step()
"""
SET_UPS = {
    "fabric": "import lightning; helper = lightning.Fabric(); model, optimizer = helper.setup(model, optimizer)",
    "accelerate": "import accelerate; helper = accelerate.Accelerator(); model = helper.prepare(model)",
    "wrapped": "import accelerate, ort_strategy; helper = accelerate.Accelerator()\n"
    "model = helper.prepare(ort_strategy.ORTModule(model))",
}


@pytest.mark.parametrize(
    "framework", [pytest.param(x, marks=[pytest.mark.slow] * (x != "accelerate")) for x in SET_UPS]
)
def test_bench_stops_a_loop_after_a_few_steps(framework, tmp_path, capsys):
    (tmp_path / "train.py").write_text(LOOP.format(SET_UPS[framework]))
    assert main(["bench", "--steps", "6", str(tmp_path / "train.py")]) == 0, capsys.readouterr().err
    output = capsys.readouterr().out
    assert "100% on ONNX Runtime" in output and "session runs: 12" in output and "mean of 4 steps" in output
