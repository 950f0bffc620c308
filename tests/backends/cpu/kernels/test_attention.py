import pytest
import torch
import torch.nn.functional as F
from native_nodes import each_library, run_node, strided

pytestmark = each_library

# batch, heads, key heads, queries, keys, size, value size
SIZES = [(1, 1, 1, 1, 1, 1, 1), (2, 3, 3, 7, 5, 3, 17), (1, 4, 1, 101, 131, 16, 8), (3, 4, 2, 67, 53, 67, 32)]
EMPTY = [
    (0, 2, 2, 3, 3, 4, 4),
    (2, 0, 0, 3, 3, 4, 4),
    (2, 2, 1, 0, 3, 4, 4),
    (2, 2, 1, 3, 0, 4, 4),
    (1, 1, 1, 3, 3, 0, 0),
]
MASKS = {
    "none": lambda b, h, q, k: None,
    "padding": lambda b, h, q, k: torch.arange(k) < torch.randint(k + 1, (b, 1, 1, 1)),
    "random": lambda b, h, q, k: (torch.rand(b, h, k, q) < 0.3).mT,
    "rows": lambda b, h, q, k: torch.rand(q, 1) < 0.5,
    "additive": lambda b, h, q, k: torch.randn(h, q, k).masked_fill(torch.rand(q, k) < 0.5, -torch.inf),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operands(batch, heads, key_heads, queries, keys, size, value_size):
    """The gradient, query, key and value, each laid out differently."""
    return (
        torch.randn(batch, heads, queries, value_size),
        torch.randn(batch, queries, heads, size).transpose(1, 2),
        torch.randn(batch, key_heads, size, keys).mT,
        torch.randn(batch, keys, key_heads, 2 * value_size)[..., value_size:].transpose(1, 2),
    )


def native(library, gradient, query, key, value, mask=None, seed=None, **attributes):
    inputs = [*strided(query), *strided(key), *strided(value), *strided(mask), seed]
    results = run_node(library, "Attention", inputs, scale=0.3, **attributes)
    results += run_node(
        library, "AttentionGradient", [*strided(gradient), *inputs], [torch.float32] * 3, scale=0.3, **attributes
    )
    return [result.transpose(1, 2) for result in results]


def reference(gradient, query, key, value, mask=None, causal=False, kept=1.0):
    leaves = [x.double().requires_grad_() for x in (query, key, value)]
    keys, values = (x.repeat_interleave(query.size(1) // max(key.size(1), 1), 1) for x in leaves[1:])
    scores = 0.3 * leaves[0] @ keys.mT
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    output = (torch._safe_softmax(scores, -1) * kept) @ values
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient.double())]


def assert_match(actual, expected):
    torch.testing.assert_close([x.double() for x in actual], expected, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize("causal", [False, True])
def test_output_and_gradients(library, masking, causal):
    for sizes in SIZES + EMPTY:
        tensors, mask = operands(*sizes), MASKS[masking](*sizes[:2], *sizes[3:5])
        assert_match(native(library, *tensors, mask, causal=causal), reference(*tensors, mask, causal))


def test_more_keys_than_one_block_of_a_product(library):
    tensors = operands(1, 1, 1, 7, 2003, 67, 5)
    assert_match(native(library, *tensors), reference(*tensors))


@pytest.mark.parametrize("p", [0.25, 1.0])
@pytest.mark.parametrize("threads", [1, 3, 64])
def test_backward_draws_the_dropout_mask_of_forward(library, p, threads):
    gradient, query, key, value = operands(2, 2, 1, 61, 37, 5, 37)
    gradient[:, :, ::3] = 0
    seed, identity = torch.tensor(7), torch.eye(37).expand_as(value)
    kept = native(library, gradient, query, key, identity, seed=seed, dropout=p)[0] != 0
    assert kept.float().mean() == pytest.approx(1 - p, abs=0.02)
    assert p == 1 or not torch.equal(kept[0, 0], kept[0, 1])

    actual = native(library, gradient, query, key, value, seed=seed, dropout=p, causal=True, threads=threads)
    assert_match(actual, reference(gradient, query, key, value, causal=True, kept=kept / (1 - p) if p < 1 else 0))


def test_hidden_keys_and_queries_without_a_gradient_get_exact_zeros(library):
    tensors, mask = operands(2, 2, 2, 59, 59, 8, 8), torch.rand(59) < 0.5
    silent = torch.rand(59) < 0.5
    tensors[0][:, :, silent] = 0
    actual = native(library, *tensors, mask)
    assert_match(actual, reference(*tensors, mask))
    assert not any(rows.any() for rows in (actual[1][:, :, silent], actual[2][:, :, ~mask], actual[3][:, :, ~mask]))


@pytest.mark.parametrize("operand", [1, 2, 3])
@pytest.mark.parametrize("position", [0, 69])
@pytest.mark.parametrize("hiding", [{"causal": True}, {"mask": torch.arange(70) < 9}])
def test_nan_spreads_as_in_torch(library, operand, position, hiding):
    tensors = [x.contiguous() for x in operands(1, 2, 2, 70, 70, 8, 8)]
    tensors[operand][0, 1, position, 3] = torch.nan
    mask = hiding["mask"][None] if "mask" in hiding else None
    expected = F.scaled_dot_product_attention(*tensors[1:], mask, is_causal=mask is None, scale=0.3)
    torch.testing.assert_close(native(library, *tensors, **hiding)[0], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(1, 2, 3, 5)}, "do not fit"),
        ({"query": torch.ones(1, 3, 3, 4)}, "multiple of its key heads"),
        ({"query": torch.ones(3, 4)}, "too few dimensions"),
        ({"gradient": torch.ones(1, 2, 2, 4)}, "shape of its output"),
        ({"mask": torch.ones(2, 3)}, "does not broadcast"),
        ({"mask": torch.ones(3, 3).long()}, "bool or float32"),
        ({"dropout": 0.5}, "needs a seed"),
    ],
)
def test_bad_operands_are_refused(library, change, message):
    arguments = dict.fromkeys(["gradient", "query", "key", "value"], torch.ones(1, 2, 3, 4))
    with pytest.raises(Exception, match=message):
        native(library, **arguments | change)


def test_running_out_of_scratch_memory_is_an_error(library):
    query, key = torch.ones(1, 2, 1, 1), torch.ones(1, 2, 1, 1).expand(1, 2, 2**50, 1)
    with pytest.raises(Exception, match="Failed to allocate memory"):
        run_node(library, "Attention", [*strided(query), *strided(key), *strided(key)], scale=1.0)
