import pytest
import torch
import transformers
from capture_kit import Pair, products_in_torch, step
from kernel_use import leaf, matches_eager, running_on_ort

from ort_strategy.runtime.native import kernel_library

pytestmark = pytest.mark.skipif(getattr(kernel_library(), "isa", "portable") == "portable", reason="needs vectors")


@pytest.fixture
def experts():
    pytest.importorskip("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("this release of transformers has no such operator")
    return torch.ops.transformers.grouped_mm_fallback


@pytest.mark.parametrize("transposed", [False, True])
def test_empty_groups_and_rows_in_no_group(experts, transposed):
    def function(x, weights, ends):
        return experts(x, weights.transpose(1, 2) if transposed else weights, ends)

    ends = torch.tensor([0, 1, 1, 90, 97], dtype=torch.int32)
    weights = leaf(5, 19, 33) if transposed else leaf(5, 33, 19)
    forward, backward = matches_eager(function, leaf(100, 33), weights, ends)
    assert forward["GroupedProduct"] == backward["GroupedProduct"] == backward["GroupedOuterProduct"] == 1


def test_ends_that_fall_are_an_error(experts):
    x, weights = leaf(6, 4), leaf(2, 4, 4)
    with pytest.raises(RuntimeError):
        running_on_ort(experts, x, weights, torch.tensor([2, 6]))(x, weights, torch.tensor([-9, -11]))


def test_torchs_own_operator():
    inputs = leaf(24, 16, dtype=torch.bfloat16), leaf(3, 16, 8, dtype=torch.bfloat16), torch.tensor([8, 8, 24]).int()
    forward, backward = matches_eager(torch._grouped_mm, *inputs, tolerance=1e-2)
    assert forward["GroupedProduct"] == backward["GroupedProduct"] == backward["GroupedOuterProduct"] == 1


def test_a_mixture_of_experts(experts):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_attention_heads=2, use_cache=False, **sizes)
    pair, tokens = Pair(transformers.MixtralForCausalLM(config), strict=True), torch.randint(64, (4, 12))
    pair.check(tokens, labels=tokens)
    assert products_in_torch(lambda: step(pair.ort, tokens, labels=tokens)) == 0
    assert pair.report.arithmetic.on_ort == pair.report.arithmetic.total
