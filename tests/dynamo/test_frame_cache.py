"""A warm start traces nothing, and whatever would change the trace makes it cold. A new model stands for a process."""

import copyreg
import sys
import textwrap
import types

import pytest
import torch
from capture_kit import Pair, assert_on_ort, step
from launching import output_of, run_python, started
from tiny_language_models import tiny_model, token_batches

from ort_strategy import ORTModule
from ort_strategy.dynamo import entry_frames
from ort_strategy.dynamo.frames import FrameConverter

SOURCE = """
import abc, dataclasses, enum, functools, os, torch
from torch import nn

GAIN = 2
TABLE = {"shift": 1}
RANK = [0]

class Mode(enum.Enum):
    A = 3
    B = 8

@dataclasses.dataclass
class Result:
    value: torch.Tensor
    factor: int = 4

def halved(function):
    divisor = 2
    return functools.wraps(function)(lambda *args: function(*args) / divisor)

def helper(x, power=2):
    return x**power

@torch.compiler.assume_constant_result
def rank():
    return RANK[0]

@torch.compiler.allow_in_graph
def opaque(x):
    return x.tanh()

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        return gradient * -1

class Marker(abc.ABC):
    pass

class Made:
    bend = staticmethod(torch.sigmoid)
    def __init__(self, mode=Mode.A, finish=torch.neg):
        self.mode, self.finish = mode, finish

class Base(nn.Module):
    slope = 5
    @halved
    def shape(self, x):
        return x.sin()

class Model(Base):
    def __init__(self):
        super().__init__()
        self.layer, self.offset, self.mode, self.activation = nn.Linear(4, 3), 0.5, Mode.A, torch.relu
    # A place for more.
    def forward(self, x):
        x = self.shape(self.layer(x)) * GAIN + TABLE["shift"] + self.offset + self.mode.value + rank()
        result = Result(helper(self.activation(x)) / 100 * self.slope)
        x = opaque(Reverse.apply(result.value * result.factor) / 9) + int(os.environ.get("SHIFT", "0"))
        made = Made()
        x = made.finish(made.bend(abs(x))) * made.mode.value + getattr(helper, "extra", 0) + x
        x = x + isinstance(self.layer, Marker)
        return x * getattr(self, "bonus", 1) * (7 if hasattr(torch, "flag") else 1)
"""

EDITS = [
    ("GAIN = 2", "GAIN = 3"),
    ('"shift": 1', '"shift": 2'),
    ("RANK = [0]", "RANK = [1]"),
    ("A = 3", "A = 1"),
    ("factor: int = 4", "factor: int = 2"),
    ("divisor = 2", "divisor = 3"),
    ("power=2", "power=1"),
    ("x**power", "x*power"),
    ("x.tanh()", "x.cos()"),
    ("gradient * -1", "gradient * -2"),
    ("slope = 5", "slope = 1"),
    ("mode=Mode.A", "mode=Mode.B"),
    ("finish=torch.neg", "finish=torch.exp"),
    ("torch.sigmoid", "torch.tanh"),
    ("RANK = [0]", "RANK = [0]; abs = torch.cos"),
    ("x**power\n\n", "x**power\nhelper.extra = 3\n"),
    ("    pass\n\n", "    pass\nMarker.register(nn.Linear)\n"),
    ("x.sin()", "x.cos()"),
    ("0.5, Mode", "1.5, Mode"),
    ("torch.relu", "torch.cos"),
    ("nn.Linear(4, 3)", "nn.Linear(4, 3, False)"),
    ("# A place for more.", "def shape(self, x): return x"),
    ("# A place for more.", "bonus = 2"),
    (
        "# A place for more.",
        "def __call__(self, x): return super().__call__(x)\n    def _call_impl(self, x): return -self.forward(x)",
    ),
    ("RANK = [0]", "RANK = [0]; __version__ = '2'"),
]


BROKEN = (
    SOURCE.replace("        result = Result", '        print(end="")\n        result = Result')
    .replace("        made = Made()", "        x = x * 2 if x.square().sum() > 0 else x\n        made = Made()")
    .replace("        x = x + isinstance", "        x = x @ self.layer.weight[:, :3]\n        x = x + isinstance")
)
"""In three pieces, of which the second is too cheap to export."""


@pytest.fixture
def traces(monkeypatch):
    """Has an item for each frame that Dynamo has traced, unless it found nothing to do there."""
    found, trace = [], FrameConverter._trace

    def counted(*args):
        found.append(None)
        if (result := trace(*args)).guarded_code is None:
            found.pop()
        return result

    monkeypatch.setattr(FrameConverter, "_trace", counted)
    return found


@pytest.fixture
def imported(monkeypatch):
    def load(source=SOURCE):
        module = types.ModuleType("edited")
        monkeypatch.setitem(sys.modules, "edited", module)
        # Dynamo remembers modules by name, which a new process would not.
        torch._dynamo.symbolic_convert._import_module.cache_clear()
        vars(entry_frames).pop("__import_edited", None)
        exec(compile(source, "edited.py", "exec"), vars(module))
        return module.Model()

    return load


def is_traced(traces, model, *inputs):
    """One step is compared with eager."""
    before = len(traces)
    Pair(model).check(*inputs)
    return len(traces) > before


def test_a_global_that_no_longer_names_a_weight_is_traced(traces, imported):
    def is_traced_naming(layer):
        model = imported(source)
        sys.modules["edited"].NAMED = model.get_submodule(layer).weight
        count, wrapped, x = len(traces), ORTModule(model, {"strict": True}), torch.randn(5, 4)
        torch.testing.assert_close(step(wrapped, x), step(model, x))
        assert_on_ort(wrapped)
        return len(traces) > count

    source = """
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.used(x @ NAMED)
"""
    assert [is_traced_naming(layer) for layer in ("used", "used", "spare")] == [True, False, True]


@pytest.mark.parametrize("source", [SOURCE, BROKEN], ids=["whole", "broken"])
def test_the_same_source_is_not_traced_again_whatever_the_batch(source, traces, imported):
    assert is_traced(traces, imported(source))
    assert not is_traced(traces, imported(source), torch.randn(9, 4))


@pytest.mark.parametrize(
    "edit", [x if i % 8 == 0 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(EDITS)], ids=str
)
def test_an_edit_is_traced(edit, traces, imported):
    assert is_traced(traces, imported())
    assert is_traced(traces, imported(SOURCE.replace(*edit)))
    assert not is_traced(traces, imported())


@pytest.mark.parametrize(
    "edit", [x if i == 14 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(EDITS)], ids=str
)
def test_an_edit_to_a_call_with_graph_breaks_is_traced(edit, traces, imported):
    assert is_traced(traces, imported(BROKEN))
    assert is_traced(traces, imported(BROKEN.replace(*edit)))
    assert not is_traced(traces, imported(BROKEN))


PIECES = """
import torch
from torch import nn

def first(x):
    print(end="")
    return x.sin()

def second(x):
    if x.shape[0] > 6:
        print(end="")
    return x * 2

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    def forward(self, x):
        last = lambda y: self.layers[2](y) + x
        with torch.autocast("cpu", enabled=False):
            y = self.layers[1](first(self.layers[0](x)))
        y = y.cos() if x[0, 0] > 0 else self.layers[1](y)
        return last(second(y))
"""
STRAIGHT = PIECES.replace('print(end="")\n    return x.sin', "pass\n    return x.sin").replace("x[0, 0] > 0", "True")


def breaks_of(model, *batches):
    pair = Pair(model)
    for batch in batches or [torch.ones(5, 4)]:
        pair.check(batch)
    return sorted(each.source for each in pair.report.graph_breaks)


def test_loaded_pieces_report_their_breaks_and_a_new_branch_is_traced(traces, imported):
    cold, traced = breaks_of(imported(PIECES)), len(traces)
    assert cold == ["edited.py:22", "edited.py:6"]
    assert (breaks_of(imported(PIECES)), len(traces)) == (cold, traced)
    assert "edited.py:11" in breaks_of(imported(PIECES), torch.ones(5, 4), -torch.ones(8, 4))


def test_a_break_that_is_mended_in_a_callee_is_gone(imported):
    assert "edited.py:6" in breaks_of(imported(PIECES))
    assert breaks_of(imported(PIECES.replace('print(end="")', "pass", 1))) == ["edited.py:22"]


def test_a_break_at_one_size_is_none_at_another(imported):
    assert breaks_of(imported(STRAIGHT), torch.ones(8, 4)) == ["edited.py:11"]
    assert breaks_of(imported(STRAIGHT)) == []


@pytest.mark.slow
def test_a_break_that_a_setting_or_a_mark_mends_is_gone(imported):
    assert breaks_of(imported(STRAIGHT), torch.ones(8, 4))
    with torch._dynamo.config.patch(ignore_logging_functions={print}):
        assert not breaks_of(imported(STRAIGHT), torch.ones(8, 4))
    assert not breaks_of(imported(f"{STRAIGHT}torch.compiler.allow_in_graph(second)"), torch.ones(8, 4))


BODY = """
import types, torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)
        self.a, self.b = types.SimpleNamespace(n=1), types.SimpleNamespace(n=1)
    def forward(self, x):
        {}
        return self.layer(x) * k
"""
CAUGHT = "try: k = {}\n        except (AttributeError, NameError): k = 1"
UNGUARDED_BY_DYNAMO = {
    "two objects, one of which changes": ("self.a.n += 1; k = self.b.n; print(); print()", "model.b = model.a"),
    "identity": ("k = 2 if self.a is self.b else 3", "model.b = model.a"),
    "attribute": (CAUGHT.format("self.maybe"), "model.maybe = 3"),
    "getattr": (CAUGHT.format("getattr(self.a, 'maybe')"), "model.a.maybe = 3"),
    "name": (CAUGHT.format("MAYBE"), "MAYBE = 3"),
    "closure": ("f = lambda: globals().get('MAYBE', 1); print(); k = f()", "MAYBE = 3"),
    "globals()": ("k = globals().get('MAYBE', 1)", "MAYBE = 3"),
}


def execute(statement, *models):
    for model in models:
        exec(f"global K, MAYBE; {statement}", vars(sys.modules["edited"]), {"model": model})


@pytest.mark.parametrize("case", UNGUARDED_BY_DYNAMO)
def test_what_dynamo_takes_for_granted_is_no_stale_hit(case, imported):
    body, statement = UNGUARDED_BY_DYNAMO[case]
    for _ in range(2):
        Pair(imported(BODY.format(body))).check()
    execute(statement, model := imported(BODY.format(body)))
    Pair(model).check()


@pytest.mark.slow
@pytest.mark.parametrize("case", UNGUARDED_BY_DYNAMO)
def test_nor_does_it_go_unnoticed_in_one_process(case, imported):
    body, statement = UNGUARDED_BY_DYNAMO[case]
    (pair := Pair(imported(BODY.format(body)))).check()
    for model in pair:
        model.a.n = 1
    execute(statement, *pair)
    pair.check()


def test_a_cached_function_that_holds_an_old_value_is_no_hit(traces, imported):
    source = BODY.format("k = gain()") + "import functools\nK = 1\n@functools.cache\ndef gain(): return K"
    assert is_traced(traces, imported(source)) and not is_traced(traces, imported(source))
    execute("K = 3; gain(); K = 1", model := imported(source))
    Pair(model).check()


@pytest.mark.parametrize(("body", "cure"), [("k = self.k", "model.k = 2"), ("k = K", "K = 2")])
def test_a_fault_that_is_mended_leaves_no_graph_break(body, cure, imported):
    with pytest.raises((AttributeError, NameError)):
        ORTModule(imported(BODY.format(body)))(torch.ones(5, 4))
    execute(cure, model := imported(BODY.format(body)))
    assert breaks_of(model) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, model: patch.setenv("SHIFT", "3"),
        lambda patch, model: patch.setattr(torch, "flag", True, raising=False),
        lambda patch, model: patch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight.T),
        lambda patch, model: model.layer.register_forward_hook(lambda module, inputs, y: -y),
        lambda patch, model: setattr(model, "bonus", 3),
    ],
    ids=["environment", "attribute of a module", "method of torch's", "hook", "attribute"],
)
def test_other_surroundings_are_traced(change, traces, imported, monkeypatch):
    assert is_traced(traces, imported())
    change(monkeypatch, model := imported())
    assert is_traced(traces, model)


def test_another_value_for_getenv_is_traced(traces, imported, monkeypatch):
    source = SOURCE.replace("os.environ.get", "os.getenv")
    assert [is_traced(traces, imported(source)) for _ in range(2)] == [True, False]
    monkeypatch.setenv("SHIFT", "3")
    assert is_traced(traces, imported(source))


def test_the_classes_in_a_registry_of_the_standard_library_may_differ(traces, imported, monkeypatch):
    source = """
import copy, dataclasses, torch

@dataclasses.dataclass
class Settings:
    gain: int = 2

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.settings = Settings()
    def forward(self, x):
        return super().forward(x) * copy.deepcopy(self.settings).gain
"""
    for name, is_first in ("One", True), ("Another", False):
        with monkeypatch.context() as patch:
            patch.setitem(copyreg.dispatch_table, type(name, (), {}), repr)
            assert is_traced(traces, imported(source)) == is_first


def test_a_loaded_call_is_guarded_and_can_run_in_eager(traces, imported, monkeypatch):
    assert is_traced(traces, imported())
    pair = Pair(imported())
    pair.check()
    assert len(traces) == 1
    for model in (pair.model, pair.eager):
        model.offset = 2.5
    pair.check()
    monkeypatch.setattr(type(pair.model), "shape", lambda self, x: x.cos())
    pair.check()
    causes = [export.cause for export in pair.report.graphs]
    assert causes == ["first call", "self.offset changed", "a method of a class was replaced"]


def test_a_loaded_call_raises_eagers_error_and_has_second_derivatives(traces):
    for _ in range(2):
        eager = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Tanh())
        ids, model, found = torch.tensor([0, 2]), ORTModule(eager), []
        for each in (model, eager):
            (slope,) = torch.autograd.grad(each(ids).sum(), eager[0].weight, create_graph=True)
            found += torch.autograd.grad(slope.square().sum(), eager[0].weight)
        torch.testing.assert_close(*found)
        with pytest.raises(IndexError):
            model(ids + 1)
    assert len(traces) == 1


@pytest.mark.parametrize("family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bert", "gpt2"))])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_checkpointed_transformer_is_loaded(family, traces):
    for batches in (list(token_batches())[:1], token_batches()):
        model = tiny_model(family, use_cache=False)
        model.gradient_checkpointing_enable()
        pair = Pair(model)
        for batch in batches:
            pair.check(**batch)
    assert (len(traces), pair.report.exports) == (1, 1)


SCRIPT = """
    import sys, torch
    from capture_kit import Net, Pair
    from ort_strategy.compiler import pipeline
    from ort_strategy.dynamo.frames import FrameConverter

    trace, lower = FrameConverter._trace, pipeline.lower
    FrameConverter._trace = lambda *args: print("tracing") or trace(*args)
    pipeline.lower = lambda *args: print("lowering") or lower(*args)
    Pair(Net(lambda _, x: x.sin() * 2)).check()
    print([f"has {name}" for name in ("onnx", "torch._functorch.aot_autograd") if name in sys.modules])
    # A module that is first imported in the middle of a trace might keep one of the patches.
    names = [x for name, each in sys.modules.copy().items() if name.startswith("torch.") for x in vars(each).values()]
    assert not [x for x in names if type(x) is type(trace) and x.__globals__["__name__"].startswith("ort_strategy")]
"""


def test_processes_that_start_together_compile_once_between_them(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(SCRIPT))
    with started(script, cwd=tmp_path) as first, started(script, cwd=tmp_path) as second:
        output = output_of(first) + output_of(second)
    assert (output.count("tracing"), output.count("lowering")) == (1, 2)
    assert output.count("has ") == 2 and "has " not in run_python(script, cwd=tmp_path)


TRANSFORMER = """
    from capture_kit import Pair
    from tiny_language_models import tiny_model, token_batches
    from ort_strategy.dynamo.frames import FrameConverter

    trace = FrameConverter._trace
    FrameConverter._trace = lambda *args: print("tracing") or trace(*args)
    model = tiny_model("llama", use_cache=False)
    model.gradient_checkpointing_enable()
    Pair(model).check(**next(iter(token_batches())))
"""


@pytest.mark.slow
def test_what_tracing_leaves_on_a_librarys_classes_does_not_make_the_next_process_cold(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRANSFORMER))
    outputs = [run_python("train.py", cwd=tmp_path, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert ["tracing" in output for output in outputs] == [True, False]
