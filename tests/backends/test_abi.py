"""Our declaration of ONNX Runtime's C ABI against the real header, which conda-forge's onnxruntime-cpp carries."""

import os
import re
import subprocess
from pathlib import Path

import pytest

OURS = Path(__file__).parents[2] / "csrc" / "ort"
THEIRS = os.environ.get("ORT_C_API_HEADER")
TYPES = {"Any": "UNDEFINED", "Float32": "FLOAT", "Float64": "DOUBLE"}


def members(source, struct):
    body = re.search(rf"^struct {struct} {{(.*?)^}};", source, re.S | re.M)[1]
    found = re.findall(r"(?:\(\*|^  void\* |^  uint32_t )(\w+)(?:\)|;| =)", body, re.M)
    assert len(found) == body.count(";") - body.count("later[")
    return found


@pytest.mark.skipif(not THEIRS, reason="set ORT_C_API_HEADER to the path of onnxruntime_c_api.h")
def test_positions_and_numbers_match_the_real_header():
    source = (OURS / "abi.h").read_text() + (OURS / "provider_abi.h").read_text()
    entries = re.findall(r"constexpr Entry<(\d+),[^;]*?(ep_table)?>\s+(\w+);", source)
    types, arities, _ = (
        re.findall(r"k(\w+) = ", body) for body in re.findall(r"enum class \w+ : int {(.*?)}", source, re.S)
    )
    assert len(entries) == source.count("constexpr Entry<")

    facts = [
        *(f"offsetof(Ort{'Ep' * bool(ep)}Api, {name}) == {position} * sizeof(void*)" for position, ep, name in entries),
        *(
            f"offsetof(Ort{struct}, {name}) == offsetof({struct}, {name})"
            for struct in ("ApiBase", "CustomOp", "Allocator", "Ep", "EpFactory")
            for name in members(source, struct)
        ),
        *(f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{TYPES.get(name, name.upper())} == int(Type::k{name})" for name in types),
        *(f"INPUT_OUTPUT_{name.upper()} == int(Arity::k{name})" for name in arities),
        "OrtMemTypeDefault == int(Memory::kOfProvider) && OrtMemTypeCPUInput == int(Memory::kHost)",
        "OrtHardwareDeviceType_CPU == kHardwareCpu && OrtMemoryInfoDeviceType_GPU == kMemoryOfGpu",
        "OrtDeviceMemoryType_DEFAULT == kDefaultMemory && OrtDeviceAllocator == kDeviceAllocator",
        "ORT_FAIL == kFail",
    ]
    program = f'#include "{THEIRS}"\n#include "ort/provider_abi.h"\nusing namespace ort_strategy::abi;\n'
    program += "".join(f"static_assert({fact});\n" for fact in facts)
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-I", OURS.parent, "-x", "c++", "-"]
    compiled = subprocess.run(command, input=program, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
