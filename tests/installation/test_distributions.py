"""The distributions of ONNX Runtime, and releases of torch other than the tested ones."""

import pytest
from launching import run_python

from ort_strategy.runtime.ort import IS_TRAINING_BUILD

IMPORT = "import ort_strategy.runtime.ort"


def pretend_installed(folder, **versions):
    for name, version in versions.items():
        (folder / f"{name}-{version}.dist-info").mkdir()
        (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_a_clash_is_reported_by_name(tmp_path):
    pretend_installed(tmp_path, onnxruntime="1.30.0", onnxruntime_gpu="1.31.0", onnxruntime_extensions="0.1")
    output = run_python("-c", IMPORT, cwd=tmp_path)
    assert "ORTWarning: onnxruntime 1.30.0 and onnxruntime-gpu 1.31.0 install into the same folder" in output
    assert "Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu\n" in output


def test_an_installation_left_half_deleted_gives_the_cure(tmp_path):
    pretend_installed(tmp_path, onnxruntime_gpu="1.31.0")
    (tmp_path / "onnxruntime.py").touch()
    output = run_python("-c", IMPORT, cwd=tmp_path, succeeds=False)
    assert "ImportError: ONNX Runtime does not load" in output
    assert "Run: pip uninstall -y onnxruntime-gpu && pip install onnxruntime-gpu\n" in output


@pytest.mark.skipif(not IS_TRAINING_BUILD, reason="needs onnxruntime-training")
def test_the_training_build_leaves_torch_as_it_was(tmp_path):
    script = f"""
import torch
def functions():
    return [dict(vars(module)) for module in (torch, torch.cuda, torch.nn.Module)]
before = functions()
{IMPORT}
print("changed:", [name for old, new in zip(before, functions()) for name in old if old[name] is not new[name]])
"""
    assert run_python("-c", script, cwd=tmp_path).endswith("changed: []\n")
