"""What has a symbolic, and what the docs say has one."""

import runpy
from pathlib import Path

import torch

from ort_strategy.compiler.pipeline import decompositions
from ort_strategy.ops import symbolic_for
from ort_strategy.torch_compat.operators import is_composite

aten = torch.ops.aten

WITHOUT_A_SYMBOLIC = {
    "tracing replaces it with a pure operator": {"atan2.out", "resize_", "_native_batch_norm_legit"},
    "it draws from torch's generator": {"rand", "randn", "randperm", "native_dropout"},
    "ONNX Runtime has no complex numbers": {"_fft_r2c", "_fft_c2r"},
}


def test_the_core_aten_set_is_covered():
    missing, decomposed = set(), decompositions()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default", None)
            if op and torch.Tag.core in op.tags and not (symbolic_for(op) or op in decomposed or is_composite(op)):
                missing.add(name.removeprefix("aten::"))
    assert missing == set().union(*WITHOUT_A_SYMBOLIC.values())


def test_the_page_of_operators_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_operators.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run: python docs/generate_operators.py"
