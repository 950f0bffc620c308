"""Inputs on which ONNX Runtime's own operators differ from torch's. Each must give torch's value."""

import math

import pytest
import torch
import torch.nn.functional as F
from graph_kit import Compiled, assert_same, on_ort, outcome
from torch import tensor

NAN, INF = math.nan, math.inf
INT32_MIN, INT64_MIN = -(2**31), -(2**63)

pytestmark = pytest.mark.parametrize("native", [True, False], ids=["native", "stock"])


def half(*values):
    return tensor(values, dtype=torch.float16)


def int32(*values):
    return tensor(values, dtype=torch.int32)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


VALUES = {
    "transposed matrix times vector": (lambda a, v: a.T @ v, [[[1.0, 2], [3, 4]], [1.0, 0]], [1.0, 2]),
    "max of NaN": (lambda x: (x.amax(), x.amin(), x.max(0).values), [[1, NAN]], (NAN, NAN, NAN)),
    "argmax of NaN": (lambda x: (x.argmax(), x.argmin(), x.min(0).indices), [[1, NAN, NAN]], (1, 1, 1)),
    "scattered NaN": (lambda x, i: x[:1].scatter_reduce(0, i, x, "amax"), [[1, NAN, 2], [0, 0, 0]], [NAN]),
    "softmax of nothing": (lambda x: (x.softmax(0), torch._safe_softmax(x, 0)), [[-INF, -INF]], ([NAN, NAN], [0.0, 0])),
    "masked attention row": (attend, [[[[[1.0], [1]]]], [[False, False], [True, True]]], [[[[0.0], [1]]]]),
    "integer floor division": (torch.floor_divide, [[9, -9, 9, -9], [4, 4, -4, -4]], [2, -3, -3, 2]),
    "integer remainder": (torch.remainder, [[9, -9, 9, -9], [4, 4, -4, -4]], [1, 3, -3, -1]),
    "least int32 over -1": (torch.floor_divide, [int32(INT32_MIN), int32(-1)], int32(INT32_MIN)),
    "least int64 over -1": (torch.floor_divide, [[INT64_MIN], [-1]], [INT64_MIN]),
    "float remainder": (torch.remainder, [[-1.5, 1.5], [1.0, -1]], [0.5, -0.5]),
    "sigmoid's tails": (torch.sigmoid, [[-17, -18, 17.844]], [4.139938e-8, 1.522998e-8, 1]),
    "log of sigmoid": (lambda x: (x.sigmoid().log(), F.logsigmoid(x)), [[-18.0]], ([-18.0], [-18.0])),
    "nothing above 1": (lambda x: (x.sigmoid() > 1) | (x.tanh() > 1), [[8.54018, 17.844]], [False, False]),
    "clamped infinity": (lambda x: (x.clamp(min=0), x.relu()), [[INF]], ([INF], [INF])),
    "NaN bound": (lambda x, bound: x.clamp(min=bound), [[1.0], [NAN]], [NAN]),
    "reshaped nothing": (lambda x: x.reshape(3, 0).sum(1) + 1, [torch.zeros(0, 3)], [1.0, 1, 1]),
    "mean of nothing": (lambda x: x.mean(0), [torch.zeros(0, 2)], [NAN, NAN]),
    "int64 sum": (torch.sum, [[2**53, 1]], 2**53 + 1),
    "int32 sum": (torch.sum, [int32(2**31 - 1, 2**31 - 1)], 2**32 - 2),
    "integer power": (lambda x: x**39, [[3]], [3**39]),
    "float16 intermediate": (lambda a, b: (a + b) - a, [half(2048), half(1)], half(0)),
    "float16 overflow": (lambda x: (x * 2) / 2, [half(60_000)], half(INF)),
    "sign of NaN": (torch.sign, [[NAN]], [0.0]),
    "negative zero": (lambda x, y: 1 / torch.where(y > 0, x, y), [[-0.0], [1.0]], [-INF]),
    "tiny elu": (F.elu, [[-1e-8]], [-1e-8]),
    "everything dropped": (lambda x: F.dropout(x, 1.0), [[1.0, 2]], [0.0, 0]),
    "logic on bool": (lambda x, y: (torch.where(x, y, x), x < y, x + y), [[True], [False]], ([False], [False], [True])),
    "reductions of bool": (lambda x: (x.sum(), x.max(), x.cumsum(0)), [[True, True]], (2, True, [1, 2])),
    "relu of int64": (torch.relu, [[-1, 2**60 + 1]], [0, 2**60 + 1]),
    "float16 scatter": (lambda x, i: x.scatter_add(0, i, x), [half(1, 2), [0, 0]], half(4, 2)),
    "every label ignored": (F.cross_entropy, [torch.ones(2, 3), [-100, -100]], NAN),
}


@pytest.mark.parametrize("name", VALUES)
def test_value(name, native):
    function, inputs, values = VALUES[name]
    inputs = [torch.as_tensor(x) for x in inputs]
    expected = [torch.as_tensor(value) for value in (values if isinstance(values, tuple) else [values])]
    for results in (outcome(function, inputs), on_ort(function, *inputs, native=native)):
        torch.testing.assert_close(results["results"], expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((4_000_000,), torch.sum),
        ((4_000_000,), torch.mean),
        ((4_000_000,), torch.linalg.vector_norm),
        ((1_000_000,), lambda x: x.cumsum(0)),
        ((4_000_000, 2), lambda x: x.sum(0)),
        ((4096, 768), lambda x: x.mean(0)),
    ],
)
def test_long_sums_do_not_drift(shape, function, native):
    x = torch.full(shape, 0.1)
    (result,) = on_ort(function, x, native=native)["results"]
    torch.testing.assert_close(result.double(), function(x.double()), rtol=1e-6, atol=0)


def test_layer_norm_of_a_sum_far_from_zero(native):
    def normalise(x, y):
        return F.layer_norm(x + y, [256])

    torch.manual_seed(0)
    x, y = torch.randn(64, 256) + 1e4, torch.randn(64, 256) * 0.1
    (result,) = on_ort(normalise, x, y, native=native)["results"]
    exact = normalise(x.double(), y.double())
    assert (result - exact).abs().max() <= 1.5 * (normalise(x, y) - exact).abs().max()


def test_dropout_between_negations_is_kept_and_each_draw_is_its_own(native):
    def function(x):
        return -F.dropout(-x), x * torch.rand_like(x), x * torch.rand_like(x)

    x = torch.ones(100)
    assert_same(on_ort(function, x, native=native), outcome(function, [x]))


@pytest.mark.parametrize("look_up", [F.embedding, lambda ids, table: table[ids]], ids=["embedding", "indexing"])
def test_no_lookup_is_lost_between_threads(look_up, native):
    threads, ids, table = torch.get_num_threads(), torch.arange(100_000) % 4, torch.zeros(4, 16, requires_grad=True)
    torch.set_num_threads(2)
    try:
        compiled = Compiled(look_up, [ids, table], native=native)
        for _ in range(20):
            (gradient,) = torch.autograd.grad(compiled(ids, table)[0].sum(), table)
            assert (gradient == 25_000).all()
    finally:
        torch.set_num_threads(threads)
    assert compiled.export.torch_nodes == 0


def test_the_last_of_duplicate_writes_wins(native):
    ids, rows = torch.arange(100_000) % 4, torch.arange(100_000.0).unsqueeze(1).repeat(1, 8)
    (result,) = on_ort(lambda ids, rows: rows[:4].index_put([ids], rows), ids, rows, native=native)["results"]
    assert torch.equal(result, rows[-4:])


LOOKUPS = {
    "embedding": (lambda x, i: F.embedding(i, x), [-1, 3]),
    "cross_entropy": (F.cross_entropy, [-1, 3]),
    "nll_loss": (F.nll_loss, [-1, 3]),
    "gather": (lambda x, i: x.gather(1, i[None]), [-1, 3]),
    "index_select": (lambda x, i: x.index_select(0, i), [-1, 3]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.0), [-1, 3]),
    "index_add": (lambda x, i: x.index_add(0, i, x), [-1, 3]),
    "one_hot": (lambda x, i: F.one_hot(i, 3) * x, [-1, 3]),
    "take": (torch.take, [-10, 9]),
    "indexing": (lambda x, i: x[i, i], [-4, 3]),
    "index_put": (lambda x, i: x.index_put([i], x), [-4, 3]),
    "integer division": (lambda x, i: x * (5 // i), [0]),
    "binary_cross_entropy": (lambda x, i: F.binary_cross_entropy(x[0], i / 2), [-1, 3]),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_what_eager_refuses_raises_eagers_error(name, native):
    function, refused = LOOKUPS[name]
    x, valid = torch.rand(3, 3, requires_grad=True), tensor([1, 2, 1])
    compiled = Compiled(function, [x, valid], native=native)
    for value in refused:
        with pytest.raises((IndexError, RuntimeError)) as eagers:
            function(x, tensor([1, value, 2]))
        with pytest.raises(eagers.type) as ours:
            compiled(x, tensor([1, value, 2]))
        assert str(ours.value).endswith(str(eagers.value))
    assert_same(compiled(x, valid), [function(x, valid)])
    assert compiled.export.ort_nodes and compiled.fallbacks == []


def test_a_fully_masked_row_has_finite_gradients(native):
    x, mask = torch.randn(2, 2, 5, 8, requires_grad=True), torch.ones(5, 5, dtype=torch.bool).tril(-1)
    actual = on_ort(attend, x, mask, native=native)
    assert_same(actual, outcome(attend, [x, mask]))
    assert actual["gradients"][0].isfinite().all()
    assert not actual["results"][0][:, :, 0].any()


@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_nan_reaches_the_loss_wherever_eagers_does(poison, native):
    def losses(x, weight, labels):
        hidden = F.layer_norm(F.linear(x, weight).relu().clamp(max=5), [8])
        heads = x.view(2, 1, 3, 8)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        pooled = x.amax(1), x.tanh().sum(), F.gelu(x).sum(), x.softmax(1).sum(), attended.sum()
        return F.cross_entropy(F.linear(hidden, weight), labels), F.cross_entropy(x, labels), *pooled

    inputs = [torch.randn(6, 8), torch.randn(8, 8), tensor([0, 1, -100, 3, 4, 5])]
    compiled = Compiled(losses, inputs, native=native)
    for tensor_, position in [(0, (1, 1)), (0, (2, 7)), (0, (5, 0)), (1, (3, 3))]:
        spoiled = [x.clone() for x in inputs]
        spoiled[tensor_][position] = poison
        finite = [[y.isfinite().tolist() for y in function(*spoiled)] for function in (compiled, losses)]
        assert finite[0] == finite[1]
    assert compiled.export.torch_nodes == 0


def test_a_gradient_whose_size_depends_on_a_mask(native):
    def blank_out(x, mask, filler):
        y = x.sin()
        y[mask] = filler
        return y * x

    x, filler = torch.randn(6, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    compiled = Compiled(blank_out, [x, x[:, 0] > 0, filler], native=native)
    for count in (0, 1, 4):
        inputs = [x, torch.arange(6) < count, filler]
        assert_same(outcome(compiled, inputs), outcome(blank_out, inputs))
    assert compiled.export.ort_nodes
    assert compiled.fallbacks == []
