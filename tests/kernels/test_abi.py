"""Our declaration of ONNX Runtime's C ABI against the real header, which conda-forge's onnxruntime-cpp carries."""

import os
import re
import subprocess
from pathlib import Path

import pytest

OURS = Path(__file__).parents[2] / "csrc" / "cpu" / "ort_abi.h"
THEIRS = os.environ.get("ORT_C_API_HEADER")
TYPES = {"Any": "UNDEFINED", "Float32": "FLOAT", "Float64": "DOUBLE"}


@pytest.mark.skipif(not THEIRS, reason="set ORT_C_API_HEADER to the path of onnxruntime_c_api.h")
def test_positions_and_numbers_match_the_real_header():
    source = OURS.read_text()
    entries = re.findall(r"constexpr Entry<(\d+),[^;]*>\s+(\w+);", source)
    callbacks = re.findall(r"(?:\(\*|void\* |uint32_t )([A-Z]\w+|version)[);]", source.split("struct CustomOp {")[1])
    types, arities = (
        re.findall(r"k(\w+) = ", body) for body in re.findall(r"enum class \w+ : int {(.*?)}", source, re.S)
    )
    assert len(entries) == source.count("constexpr Entry<")

    facts = [
        *(f"offsetof(OrtApi, {name}) == {position} * sizeof(void*)" for position, name in entries),
        *(f"offsetof(OrtCustomOp, {name}) == offsetof(CustomOp, {name})" for name in callbacks),
        *(f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{TYPES.get(name, name.upper())} == int(Type::k{name})" for name in types),
        *(f"INPUT_OUTPUT_{name.upper()} == int(Arity::k{name})" for name in arities),
        f"sizeof(CustomOp) == {len(callbacks)} * sizeof(void*)",
        "offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi)",
        "ORT_FAIL == kFail",
    ]
    program = f'#include "{THEIRS}"\n#include "{OURS}"\nusing namespace ort_strategy::abi;\n'
    program += "".join(f"static_assert({fact});\n" for fact in facts)
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    compiled = subprocess.run(command, input=program, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
