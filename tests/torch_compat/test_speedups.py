"""The shortcuts of tracing change no graph, and leave torch as it was."""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair
from torch import fx
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ort_strategy.dynamo import guards
from ort_strategy.torch_compat.patches import speedups
from ort_strategy.torch_compat.shapes import expression_of, layout_expressions


def folded(_, hidden):
    rows = hidden.shape[0]
    hidden = hidden.view(rows, 2, 1, 4).cumsum(1).view(-1, 4).sin().view(rows, 8)
    return torch.cat([hidden[: rows // 2].flip(0), hidden.t().reshape(-1, 8)[rows // 2 :] * (rows % 3)])


def normalised(_, hidden):
    image = (hidden[:, :, None, None] * hidden.view(-1, 1, 2, 4)).sin()
    last = image.contiguous(memory_format=torch.channels_last)
    weight, bias = hidden[:2]
    norms = F.group_norm(image, 2), F.group_norm(last, 4, weight, bias), F.group_norm(image.transpose(2, 3), 2, bias).mT
    return sum((x * image).mean((2, 3)) for x in (*norms, F.group_norm(image.detach(), 1, weight)))


def activated(_, hidden):
    image, (weight, bias) = hidden[:, :, None, None] * hidden.view(-1, 1, 2, 4), hidden[:2]
    for x in (image, image.contiguous(memory_format=torch.channels_last), image.mT, hidden[..., None, None]):
        x = F.batch_norm(x, torch.zeros(8), torch.ones(8), weight, bias, training=True)
        hidden = hidden + (F.silu(x).relu() + F.hardswish(x)).mean((2, 3))
    return hidden


@pytest.mark.parametrize("between", [folded, normalised, activated])
def test_the_models_are_the_same_without_them(between, tmp_path, monkeypatch):
    def models(name):
        pair = Pair(Net(between), save_onnx=tmp_path / name, cache_dir=tmp_path / f"{name}_cache")
        for rows in (11, 14):
            pair.check(torch.randn(rows, 4))
        return pair.report.exports, sorted(file.read_bytes() for file in (tmp_path / name).glob("*.onnx"))

    methods = dict(vars(SymNode))
    quick = models("quick")
    assert vars(SymNode) == methods
    monkeypatch.setattr(speedups, "_SPEEDUPS", ())
    assert quick[1] and models("plain") == quick


@pytest.mark.parametrize("least", [0, 1, 2, 5])
def test_a_comparison_that_bounds_settle_holds_for_every_size(least):
    def sizes(m, n):
        return [-1, 0, 1, 2, 4, 5, m, n, 2 * m, m * m, m * n, 4 * m * n, -m, m // 2, m - 3, (m - 3) * (n - 4), m + n]

    shapes, settled = ShapeEnv(duck_shape=False), 0
    m, n = (shapes.create_unspecified_symint_and_symbol(7, LocalSource(name), DimDynamic.DYNAMIC) for name in "mn")
    torch._check(m >= least)
    torch._check(n >= 2)
    samples = [sizes(*each) for each in itertools.product(range(least, 9), range(2, 9))]
    operations = operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt, torch.sym_max
    with speedups.quick_tracing():
        pairs = itertools.product(enumerate(sizes(m, n)), repeat=2)
        for ((i, a), (j, b)), operation in itertools.product(pairs, operations):
            result = expression_of(operation(a, b))
            if type(result) is bool:
                assert all(operation(sample[i], sample[j]) == result for sample in samples), (operation, a, b)
                settled += isinstance(a, torch.SymInt)
            elif operation is torch.sym_max and result in (known := [expression_of(a), expression_of(b)]):
                assert all(max(x[i], x[j]) == x[(i, j)[known.index(result)]] for x in samples), (a, b)
    assert settled > 50


def test_fixed_sizes_get_the_layout_that_torch_gives_them(monkeypatch):
    def layouts():
        fixed = (StatelessSymbolicContext([DimDynamic.STATIC] * x.ndim) for x in tensors)
        mode = FakeTensorMode(shape_env=ShapeEnv())
        fakes = [mode.from_tensor(x, symbolic_context=each) for x, each in zip(tensors, fixed, strict=True)]
        return list(map(layout_expressions, fakes))

    x = torch.randn(4, 6, 8)
    tensors = [x, x.mT, x[1:, ::2], x[:, :1].expand(4, 5, 8), x[:0], x[0, 0, 3]]
    expected = layouts()
    monkeypatch.delattr(ShapeEnv, "create_symbol")
    with speedups.quick_tracing():
        assert layouts() == expected


def test_results_from_the_cache_of_fake_tensors_keep_their_flags_and_memory():
    def results():
        FakeTensorMode.cache.clear()
        mode = FakeTensorMode(shape_env=ShapeEnv())
        x = mode.from_tensor(torch.randn(4, 6, dtype=torch.cfloat), static_shapes=False)
        with mode:
            makers = torch.sin, torch.conj, torch.detach, lambda x: x.conj().imag, lambda x: x.mT[1:].detach()
            found = [make(x) for make in makers * 2] + [torch._efficientzerotensor(x.shape) for _ in range(2)]
        storage = x.untyped_storage()
        return [(layout_expressions(y), torch._C._dispatch_keys(y), y.untyped_storage() is storage) for y in found]

    expected = results()
    with speedups.quick_tracing():
        assert results() == expected


def test_a_graph_is_turned_into_python_only_if_it_is_run(monkeypatch):
    graphs, generate = [], fx.Graph.python_code
    monkeypatch.setattr(fx.Graph, "python_code", lambda x, *a, **k: graphs.append(x) or generate(x, *a, **k))
    Pair(Net()).check()
    assert not any("example_value" in node.meta for graph in graphs for node in graph.nodes)


def test_a_module_without_hooks_has_one_guard_for_that(monkeypatch):
    kinds, clear = [], guards.clear_guards
    monkeypatch.setattr(guards, "clear_guards", lambda x: kinds.extend(y.create_fn_name() for y in x) or clear(x))
    Pair(Net()).check()
    assert (kinds.count("no_hooks"), kinds.count("EMPTY_NN_MODULE_HOOKS_DICT")) == (3, 0)
