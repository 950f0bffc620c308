"""What the disk cache serves, and all that must make it miss. A new model is as good as a new process for that."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, compiled, mlp, step, wrapped
from launching import output_of, run_python, started
from tiny_language_models import tiny_model, token_batches
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_strategy import register_gradient, register_symbolic, symbolic_override
from ort_strategy.aot import tracing
from ort_strategy.compiler import pipeline
from ort_strategy.compiler.cache import key
from ort_strategy.diagnostics.statistics import PROCESS
from ort_strategy.ops import registrations

aten = torch.ops.aten


def hits(model, *args, wrap=wrapped, **options):
    """Whether every export of one step came from the cache. The step is compared with eager."""
    known = len(PROCESS.exports)
    Pair(model, wrap, **options).check(*args)
    return all_cached(known)


def all_cached(known):
    assert PROCESS.exports[known:]
    return all(export.cached for export in PROCESS.exports[known:])


def net(function):
    return Net(lambda _, hidden: function(hidden))


@pytest.fixture
def forbid_compiling(monkeypatch):
    def forbid():
        monkeypatch.delattr(tracing, "trace")
        monkeypatch.delattr(pipeline, "lower")

    return forbid


@pytest.fixture(autouse=True)
def _own_registrations(monkeypatch):
    monkeypatch.setattr(registrations, "_symbolics", {})
    monkeypatch.setattr(registrations, "_gradients", {})


SLOPE = 2


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * SLOPE


class Views(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden[:, :2], hidden.t(), x.view(-1)


MODELS = {
    "layers": mlp,
    "buffers": lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
    "views": lambda: Views(4, 3),
    "function": lambda: net(Doubled.apply),
    "checkpoint": lambda: net(lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    "constant": lambda: net(lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8])),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_second_model_differentiates_and_lowers_nothing(build, forbid_compiling):
    assert not hits(build())
    forbid_compiling()
    assert hits(build())


def test_torch_compile_uses_the_cache(forbid_compiling):
    assert not hits(mlp(), wrap=compiled)
    forbid_compiling()
    assert hits(mlp(), wrap=compiled)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_transformer_is_served_whatever_its_first_batch(family, forbid_compiling):
    first, *others = token_batches()
    Pair(tiny_model(family, use_cache=False)).check(**first)
    forbid_compiling()
    pair = Pair(tiny_model(family, use_cache=False))
    for batch in others:
        pair.check(**batch)
    assert pair.report.exports == 1


def test_a_seed_gives_the_same_dropout_cold_and_warm(forbid_compiling):
    def run():
        torch.manual_seed(0)
        return step(wrapped(net(F.dropout)), torch.randn(5, 4))

    cold = run()
    forbid_compiling()
    torch.testing.assert_close(run(), cold, rtol=0, atol=0)


def test_a_backward_that_was_never_needed_is_compiled_from_the_entry(monkeypatch):
    wrapped(mlp())(torch.randn(5, 4))
    monkeypatch.delattr(tracing, "trace")
    assert hits(mlp())


@pytest.mark.filterwarnings("ignore:.*airy_ai")
def test_a_hit_keeps_the_fallbacks():
    for cached in (False, True):
        pair = Pair(net(lambda x: torch.special.airy_ai(x.detach()) + x), in_torch=["aten.special_airy_ai"])
        pair.check()
        assert PROCESS.exports[-1].cached == cached
        assert [fallback.op for fallback in pair.report.fallbacks] == ["aten.special_airy_ai.default"]


def test_a_hit_guards_what_tracing_assumed():
    """Only AOTAutograd sees this branch, so Dynamo learns of it from the cache or not at all."""
    register_gradient(aten.sin)(lambda grad, x: grad * x.cos() if x.shape[0] > 6 else x.cos() * grad)
    small, large = torch.randn(5, 4), torch.randn(9, 4)
    assert not hits(net(torch.sin), small)
    pair = Pair(net(torch.sin))
    known = len(PROCESS.exports)
    pair.check(small)
    pair.check(large)
    assert [export.cached for export in PROCESS.exports[known:]] == [True, False]
    assert hits(net(torch.sin), small) and hits(net(torch.sin), large)


@pytest.mark.parametrize("function", [torch.mul, F.leaky_relu])
def test_a_float_that_changes_is_never_stale(function):
    for _ in range(2):
        pair = Pair(Net(lambda self, x: function(x, self.factor), factor=0.0))
        known = len(PROCESS.exports)
        for factor in torch.rand(3).tolist():
            pair.eager.factor = pair.model.factor = factor
            pair.check()
    assert any(export.cached for export in PROCESS.exports[known:]) == (function is torch.mul)


def test_another_graph_misses():
    for factor in (2, 3):
        assert not hits(net(lambda x, factor=factor: x * factor))
        assert not hits(net(lambda x, factor=factor: x * torch.tensor([factor] * 8)))


def test_other_inputs_miss():
    frozen = mlp()
    frozen[0].requires_grad_(False)
    assert not hits(mlp())
    assert not hits(frozen)
    assert not hits(mlp(), torch.randn(4, 5).t())
    assert not hits(mlp().double(), torch.randn(5, 4, dtype=torch.float64))


def test_other_modes_miss():
    assert not hits(mlp())
    with torch.no_grad():
        assert not hits(mlp())
    known = len(PROCESS.exports)
    with torch.autocast("cpu"):
        assert wrapped(mlp())(torch.randn(5, 4)).dtype == torch.bfloat16
    assert not all_cached(known)


def test_options_that_change_a_plan_miss():
    assert not hits(mlp())
    assert not hits(mlp(), torch_rng=True)
    assert not hits(mlp(), memory_budget=0.5)
    assert hits(mlp(), strict=True)


def test_another_installation_misses(monkeypatch):
    assert not hits(mlp())
    monkeypatch.setattr(key, "_INSTALLATION", "other")
    assert not hits(mlp())


def test_the_installation_is_known_by_its_files_and_versions(monkeypatch):
    before = list(key._installation())
    assert {"passes/partition.py", "ops/products.py"} < {str(part[0]) for part in before}
    for library in (torch, key.onnxruntime):
        with monkeypatch.context() as patch:
            patch.setattr(library, "__version__", "0")
            assert list(key._installation()) != before


def test_an_edited_backward_misses(monkeypatch):
    assert not hits(net(Doubled.apply))
    monkeypatch.setitem(globals(), "SLOPE", 3)
    assert not hits(net(Doubled.apply))


def test_a_function_replaced_inside_torch_misses(monkeypatch):
    assert not hits(net(F.softsign))
    monkeypatch.setattr(torch.Tensor, "abs", lambda x: x * x)
    assert not hits(net(F.softsign))


def output_with(function):
    model, known = wrapped(nn.Sequential(nn.Identity(), Applying(function))), len(PROCESS.exports)
    x = torch.ones(3, requires_grad=True)
    y = model(x)
    y.sum().backward()
    return y[0].item(), x.grad[0].item(), all_cached(known)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_what_a_symbolic_or_gradient_reads_is_part_of_the_key():
    settings = {"value": 2.0, "slope": 3.0}
    register_symbolic(aten.neg)(lambda g, x: x * settings["value"])
    register_gradient(aten.neg)(lambda grad, x: grad * settings["slope"])
    assert output_with(torch.neg) == (2, 3, False)
    assert output_with(torch.neg) == (2, 3, True)
    settings["value"] = 4.0
    assert output_with(torch.neg) == (4, 3, False)
    settings["slope"] = 5.0
    assert output_with(torch.neg) == (4, 5, False)


def test_a_symbolic_that_reads_a_file_is_not_cached(tmp_path, cache_dir):
    file = tmp_path / "factor"
    register_symbolic(aten.neg)(lambda g, x: x * float(file.read_text()))
    for factor in (2, 3):
        file.write_text(str(factor))
        assert output_with(torch.neg)[::2] == (factor, False)
    assert not cache_dir.exists()


def test_a_backward_lowered_under_another_symbolic_is_not_stored():
    settings = {"factor": 1.0}
    register_symbolic(aten.cos)(lambda g, x: x * settings["factor"])
    y = wrapped(nn.Sequential(nn.Identity(), Applying(torch.sin)))(torch.ones(3, requires_grad=True))
    settings["factor"] = 7.0
    y.sum().backward()
    settings["factor"] = 1.0
    assert output_with(torch.sin)[1:] == (1, True)


def test_an_edited_override_misses():
    def overridden(factor):
        return symbolic_override(lambda g, x: x * factor)(lambda x: x + 0)

    assert [output_with(overridden(factor))[::2] for factor in (2, 3, 2)] == [(2, False), (3, False), (2, True)]


def test_an_edited_custom_operator_misses():
    def operator(slope):
        @torch.library.custom_op("cache_test::same", mutates_args=())
        def same(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        same.register_fake(torch.empty_like)
        same.register_autograd(lambda ctx, grad: grad * slope)
        register_symbolic(same)(lambda g, x: x + 0)
        return same

    assert [output_with(operator(slope))[1:] for slope in (2, 3, 2)] == [(2, False), (3, False), (2, True)]


def test_a_use_of_vmap_elsewhere_does_not_switch_the_cache_off():
    torch.vmap(torch.sin)(torch.ones(2))
    assert [hits(mlp()) for _ in range(2)] == [False, True]


def test_torch_can_switch_the_cache_off(cache_dir):
    with torch.compiler.config.patch(force_disable_caches=True):
        assert not hits(mlp())
    assert not cache_dir.exists()


SCRIPT = """
    import sys
    import torch
    from capture_kit import Net, Pair
    from ort_strategy import register_gradient

    @register_gradient(torch.ops.aten.sin)
    def gradient(grad, x):
        return grad * x.cos()

    pair = Pair(Net(lambda _, x: x.sin() * {factor}))
    pair.check(torch.randn(int(sys.argv[1]), 4))
    print(pair.report)
"""


@pytest.mark.slow
def test_a_second_process_is_served(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT.format(factor=2)))
    assert "cached" not in run_python("train.py", 5, cwd=tmp_path, env={"PYTHONHASHSEED": "1"})
    assert "cached" in run_python("train.py", 7, cwd=tmp_path, env={"PYTHONHASHSEED": "2"})


@pytest.mark.slow
def test_ranks_write_at_once_and_an_edit_misses(tmp_path, cache_dir):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(SCRIPT.format(factor=2)))
    with started(script, 5, cwd=tmp_path) as first, started(script, 6, cwd=tmp_path) as second:
        assert "Warning" not in output_of(first) + output_of(second)
    assert len(list(cache_dir.iterdir())) == 2  # The call, and its graph.
    assert "cached" in run_python(script, 5, cwd=tmp_path)
    script.write_text(textwrap.dedent(SCRIPT.format(factor=3)))
    assert "cached" not in run_python(script, 5, cwd=tmp_path)
