"""When a graph is exported, when it is not, and what happens when exports keep coming."""

import gc
import threading
import time
import warnings
import weakref

import pytest
import torch
from capture_kit import Net, Pair, by_dynamo, mlp, products_in_torch, step, wrapped
from torch import nn

from ort_strategy import ORTModule, SkipCheck, UnsupportedError, report
from ort_strategy.dynamo import cache_scopes, exporting
from ort_strategy.dynamo.frames import FrameConverter
from ort_strategy.errors import ORTWarning
from ort_strategy.torch_compat.graph_cache import HAS_SCOPES, OUR_SCOPE, select_scope

either_entry = pytest.mark.parametrize("wrap", [wrapped, by_dynamo])


@pytest.fixture
def low_limit():
    with torch._dynamo.config.patch(recompile_limit=4):
        yield


def scaled(self, hidden):
    return hidden * self.scale


def branching(self, hidden):
    return hidden.relu() if self.flag else hidden.sin()


def counting(self, hidden):
    self.calls += 1
    return hidden / self.calls


def by_name(self, hidden):
    return hidden * len(self.name)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)

    def forward(self, batch):
        return self.head(self.embedding(batch["tokens"]) * batch["mask"].unsqueeze(-1))


def batch_of(size, length):
    return {"tokens": torch.randint(20, (size, length)), "mask": torch.rand(size, length)}


def test_a_usual_fit_exports_twice():
    pair = Pair(Tagger())
    for size, length in [(4, 8), (4, 11), (3, 4), (8, 3)]:
        with torch.no_grad():
            pair.check(batch_of(size, length))
        pair.check(batch_of(size, length))
    with torch.inference_mode():
        pair.check(batch_of(5, 6))
    assert [graph.cause for graph in pair.report.graphs] == ["first call", "first call with gradients"]


def test_only_batch_and_length_are_symbolic(monkeypatch):
    shapes, compile_graph = [], exporting.compile_graph

    def spy(gm, *rest):
        values = [node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder")]
        shapes.extend([isinstance(size, torch.SymInt) for size in v.shape] for v in values if getattr(v, "ndim", 0) > 2)
        return compile_graph(gm, *rest)

    monkeypatch.setattr(exporting, "compile_graph", spy)
    Pair(mlp()).check(torch.randn(5, 7, 4))
    Pair(nn.Sequential(nn.Flatten(2), nn.Linear(36, 2))).check(torch.randn(5, 3, 6, 6))
    assert shapes == [[True, True, False], [True, False, False, False]]


def test_sizes_stay_symbolic_across_a_graph_break():
    def interrupted(self, hidden):
        size, length, _ = hidden.shape
        torch._dynamo.graph_break()
        return hidden.reshape(size * length, -1)

    pair = Pair(Net(interrupted))
    pair.check(torch.randn(5, 6, 4))
    exports = pair.report.exports
    pair.check(torch.randn(2, 9, 4))
    assert pair.report.exports == exports


def test_slices_of_one_tensor_share_a_graph():
    pair, data = Pair(mlp()), torch.randn(14, 4)
    for batch in data.split(4):
        pair.check(batch)
    assert pair.report.exports == 1


def test_inference_mode_keeps_updates_in_place():
    def accumulating(self, hidden):
        self.total += hidden.sum()
        return hidden

    pair = Pair(Net(accumulating))
    with torch.inference_mode():
        for model in pair:
            model.total = torch.zeros(())
        pair.check()
        torch.testing.assert_close(pair.model.total, pair.eager.total)
        x = torch.tensor([[-1.0, 2.0, -3.0, 4.0]] * 2)
        ORTModule(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)))(x)
    assert x.tolist() == [[0, 2, 0, 4]] * 2


@either_entry
def test_an_attribute_that_the_graph_never_read_costs_nothing(wrap):
    pair = Pair(Net(scaled, scale=2.0), wrap)
    for number in range(3):
        pair.ort.note = f"step {number}"
        pair.check()
    assert pair.report.exports == 1


def test_an_alternating_flag_exports_twice():
    pair = Pair(Net(branching))
    for number in range(6):
        pair.ort.flag = pair.eager.flag = number % 2 == 0
        pair.check()
    assert [graph.cause for graph in pair.report.graphs] == ["first call", "self.flag changed"]


def test_a_scheduled_float_becomes_an_input():
    pair = Pair(Net(scaled), strict=True)
    for number in range(6):
        pair.ort.scale = pair.eager.scale = 0.9**number
        pair.check()
    assert pair.report.exports == 2


def test_a_counter_becomes_an_input():
    pair = Pair(Net(counting, calls=0))
    for _ in range(6):
        pair.check()
    assert (pair.model.calls, pair.report.exports) == (6, 2)


@either_entry
def test_build_gradient_freezes_attributes_but_not_modes_shapes_or_trainability(wrap):
    model = nn.Sequential(Net(scaled, scale=2.0), nn.BatchNorm1d(3))
    pair = Pair(model, wrap, skip_check=~SkipCheck.NONE)
    for each in pair:
        each[0].first.requires_grad_(False)
    pair.check()
    model[0].scale = 5.0
    pair.check()
    assert pair.report.exports == 1
    model[0].scale = 2.0
    for each in pair:
        each.requires_grad_(True)
    pair.check(torch.randn(7, 4))
    for each in pair:
        each.eval()
    pair.check()


@either_entry
def test_a_parameter_that_is_unfrozen_gets_a_gradient(wrap):
    pair = Pair(nn.Sequential(Net(), nn.Tanh()), wrap)
    for trainable in (False, False, False, True):
        for model in pair:
            model[0].first.requires_grad_(trainable)
        pair.check()


def test_a_float_that_is_only_used_in_an_expression_becomes_an_input():
    pair = Pair(Net(lambda self, hidden: hidden * (1 - self.decay)))
    for number in range(1, 5):
        pair.ort.decay = pair.eager.decay = number / 7
        pair.check()
    assert pair.report.exports == 2


def test_models_with_the_same_broken_code_keep_their_own_graphs():
    def interrupted(self, hidden):
        torch._dynamo.graph_break()
        return hidden.sin()

    first, second = Pair(Net(interrupted)), Pair(Net(interrupted))
    first.check()
    second.check()
    exports = second.report.exports
    assert exports == first.report.exports
    del first
    gc.collect()
    second.check()
    assert second.report.exports == exports


def test_frozen_attributes_are_each_modules_own():
    class Looped(nn.ModuleList):
        def forward(self, x):
            outputs = []
            for layer in self:
                torch._dynamo.graph_break()
                outputs.append(layer(x))
            return outputs

    layers = [Net(scaled, scale=2.0), Net(scaled, scale=3.0), Net(counting, calls=0)]
    pair = Pair(Looped(layers), skip_check="build_gradient")
    pair.check()
    pair.check()


@either_entry
def test_a_new_thread_count_exports_nothing(wrap):
    pair, threads = Pair(Net(), wrap), torch.get_num_threads()
    pair.check()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        pair.check()
    finally:
        torch.set_num_threads(threads)
    assert pair.report.exports == 1


def test_autocast_is_still_noticed():
    model = wrapped(mlp())
    model(torch.randn(5, 4))
    with torch.autocast("cpu"):
        assert model(torch.randn(5, 4)).dtype == torch.bfloat16
    assert (report(model).exports, report(model).ort_calls) == (2, 2)


def test_endless_exports_warn_once_stop_and_leave_the_layers_on_ort(low_limit):
    pair = Pair(Net(by_name))
    with pytest.warns(ORTWarning) as caught:
        for number in range(1, 10):
            pair.ort.name = pair.eager.name = "x" * number
            pair.check()
            if number == 7:
                exports = pair.report.exports
    (message,) = [str(warning.message) for warning in caught if warning.category is ORTWarning]
    assert "self.name" in message and "BUILD_GRADIENT" in message and __file__ in message
    assert pair.report.exports == exports
    assert "self.name changed" in pair.report.limits_reached[0].reason
    assert "export limit reached" in str(pair.report)
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == 0


def test_the_limit_raises_under_strict():
    model = wrapped(Net(by_name, name="x"), strict=True)
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        model(torch.randn(5, 4))
        model.name = "xx"
        with pytest.raises(UnsupportedError, match=r"self\.name"):
            model(torch.randn(5, 4))


def test_the_limit_is_reported_under_torch_compile(low_limit):
    model = by_dynamo(Net(by_name))
    with pytest.warns(ORTWarning, match=r"self\.name"), torch.no_grad():
        for number in range(1, 5):
            model.name = "x" * number
            model(torch.randn(5, 4))
    assert report(model).limits_reached


def test_evaluation_and_new_causes_do_not_use_up_the_limit():
    pair = Pair(Net(branching, flag=True))
    with torch._dynamo.config.patch(recompile_limit=3), warnings.catch_warnings(action="error", category=ORTWarning):
        with torch.no_grad():
            pair.check()
        for name in ("first.weight", "first.bias", "last.weight", "last.bias"):
            pair.check()
            for model in pair:
                model.get_parameter(name).requires_grad_(False)
    assert not pair.report.limits_reached
    assert pair.report.graphs[2].cause.startswith("self.first.weight.requires_grad changed")


@pytest.mark.parametrize("wrap", [wrapped, torch.compile(backend="ort")], ids=["wrapped", "compiled"])
def test_many_models_do_not_share_a_limit(wrap):
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2), torch.no_grad():
        for width in range(11, 15):
            Pair(mlp(width), wrap).check()
            gc.collect(1)


@either_entry
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_late_hook_fires_until_it_is_removed(wrap, kind):
    hook = {
        "forward_pre": lambda module, args: (args[0] * 2,),
        "forward": lambda module, args, output: output + 1,
        "full_backward_pre": lambda module, grad_output: (grad_output[0] * 3,),
        "full_backward": lambda module, grad_input, grad_output: (grad_input[0] * 3,),
    }[kind]
    pair = Pair(Net(), wrap)
    pair.check()
    handles = [getattr(model.last, f"register_{kind}_hook")(hook) for model in pair]
    pair.check()
    for handle in handles:
        handle.remove()
    exports = pair.report.exports
    pair.check()
    assert pair.report.exports == exports


def test_a_hook_that_keeps_a_record_runs_in_python_with_its_layer_on_ort():
    pair, seen = Pair(Net()), []
    pair.model.last.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    with warnings.catch_warnings(action="error", category=ORTWarning):
        for _ in range(6):
            pair.check()
    assert len(seen) == 6
    assert pair.report.exports <= 4  # Two of them with the hook traced.
    assert products_in_torch(lambda: step(pair.ort, torch.randn(5, 4))) == 0


def test_exporting_changes_no_buffer_and_draws_no_random_number():
    pair = Pair(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
    x, state = torch.randn(5, 4), torch.get_rng_state()
    pair.check(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_lazy_modules_draw_eagers_random_numbers():
    draws = []
    for wrap in (lambda model: model, wrapped):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.LazyLinear(3), nn.Tanh()))
        draws.append([model(torch.randn(5, 4)) for _ in range(2)])
    torch.testing.assert_close(*draws)
    assert report(model).ort_calls


def test_an_lstm_is_captured():
    pair = Pair(nn.LSTM(4, 3, batch_first=True), in_torch=["backward"])  # It is one kernel of torch's, and views.
    pair.check(torch.randn(2, 3, 4))
    assert (pair.report.exports, pair.report.graph_breaks) == (1, ())


@pytest.fixture
def called_by_two_threads(monkeypatch):
    """A model whose first calls came from two threads at once, and gave eager's results."""
    convert = FrameConverter.__call__

    def slow_to_return(self, *args):
        """Widens the gap between the end of an export and its graph being found."""
        result = convert(self, *args)
        time.sleep(0.05)
        return result

    monkeypatch.setattr(FrameConverter, "__call__", slow_to_return)
    pair, barrier, results = Pair(mlp()), threading.Barrier(2), {}
    inputs = torch.randn(2, 5, 4).unbind()

    def work(number):
        barrier.wait()
        for _ in range(20):
            output = pair.ort(inputs[number].clone())
            results[number] = output, torch.autograd.grad(output.sum(), list(pair.ort.parameters()))

    threads = [threading.Thread(target=work, args=[number]) for number in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, x in enumerate(inputs):
        output = pair.eager(x)
        expected = output, torch.autograd.grad(output.sum(), list(pair.eager.parameters()))
        torch.testing.assert_close(results[number], expected)
    return pair


def test_two_threads_share_one_export(called_by_two_threads):
    assert called_by_two_threads.report.ort_calls >= 40
    assert called_by_two_threads.report.exports == 1


@pytest.mark.skipif(not HAS_SCOPES, reason="Dynamo has no scopes before torch 2.13")
def test_a_call_that_ends_leaves_dynamos_scope_to_a_later_one():
    def current():
        select_scope(scope := select_scope(-1))
        return scope

    cache_scopes.SCOPE.enter()
    cache_scopes.SCOPE.enter()
    for expected in (OUR_SCOPE, -1):
        cache_scopes.SCOPE.leave()
        assert current() == expected


def test_deleting_a_model_frees_it_and_its_graphs(monkeypatch):
    def interrupted(self, hidden):
        torch._dynamo.graph_break()
        return hidden.sin()

    def spy(*args):
        graph, binding = compile_graph(*args)

        def run(*inputs):
            return graph(*inputs)

        alive.append(weakref.ref(run))
        return run, binding

    alive, compile_graph = [], exporting.compile_graph
    monkeypatch.setattr(exporting, "compile_graph", spy)
    for model in (Net(), Net(interrupted)):
        step(wrapped(model), torch.randn(5, 4))
        alive += [weakref.ref(model), weakref.ref(model.first.weight)]
    del model
    gc.collect()
    gc.collect()  # The first one drops the graphs from their code objects.
    assert len(alive) > 6
    assert [reference() for reference in alive] == [None] * len(alive)


def test_capture_leaves_dynamos_settings_alone():
    before = torch._dynamo.config.get_config_copy()
    x = torch.randn(5, 4)
    Pair(mlp()).check(x)
    assert torch._dynamo.config.get_config_copy() == before
    assert not vars(x)


def test_once_one_side_of_an_image_has_changed_the_other_may_too():
    pair = Pair(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh()))
    for height, width in (9, 9), (9, 12), (11, 12), (14, 7):
        pair.check(torch.randn(2, 3, height, width))
    assert pair.report.exports == 2
