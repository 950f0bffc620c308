"""Checks what the wheel named on the command line holds, and what it asks for."""

import re
import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]

path = Path(sys.argv[1])
wheel = zipfile.ZipFile(path)
information = "-".join(path.name.split("-")[:2]) + ".dist-info"
assert "-py3-none-" in path.name, "it is tied to one Python"

platform = path.stem.rpartition("-")[2]
names = ["cpu_probe", "kernels_portable"]
names += ["kernels_avx2", "kernels_avx512"] if platform.endswith(("x86_64", "amd64")) else ["kernels_neon"]
names += ["cuda_interop", "cuda_provider"] if "linux" in platform else []
libraries = [f"ort_strategy/lib/{name}.{'dll' if platform.startswith('win') else 'so'}" for name in names]
expected = {
    "ort_strategy/py.typed",
    "ort_strategy/backends/cuda/rows.cuh",
    *libraries,
    *(file.relative_to(CHECKOUT).as_posix() for file in CHECKOUT.glob("ort_strategy/**/*.py")),
    *(f"ort_strategy/{file.relative_to(CHECKOUT).as_posix()}" for file in CHECKOUT.glob("callbacks/**/*.py")),
}
held = {name for name in wheel.namelist() if not name.startswith(information) and not name.endswith("/")}
assert held == expected, f"missing: {sorted(expected - held)}, unexpected: {sorted(held - expected)}"
assert f"{information}/licenses/LICENSE" in wheel.namelist()

metadata = wheel.read(f"{information}/METADATA").decode()
assert re.search(r"^Requires-Dist: torch>=[\d.]+$", metadata, re.MULTILINE), "it is tied to one torch"
for name in libraries:
    # The CUDA extension looks torch up at run time, under a name that Python gives it.
    linked = re.findall(rb"lib(?:torch|c10|onnxruntime|python|cuda)[\w.]*\.so", wheel.read(name))
    assert not linked, f"{name} links {linked}"
print(f"{path.name}: {len(held)} files, {path.stat().st_size / 2**20:.1f} MiB")
