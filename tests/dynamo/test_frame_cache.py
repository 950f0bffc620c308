"""A warm start traces nothing, and whatever would change the trace makes it cold. A new model stands for a process."""

import sys
import textwrap
import types

import pytest
import torch
from capture_kit import Pair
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


@pytest.fixture
def traces(monkeypatch):
    """Has an item for each call that Dynamo has traced."""
    found, trace = [], FrameConverter._trace
    monkeypatch.setattr(FrameConverter, "_trace", lambda *args: found.append(None) or trace(*args))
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


def test_the_same_source_is_not_traced_again_whatever_the_batch(traces, imported):
    assert is_traced(traces, imported())
    assert not is_traced(traces, imported(), torch.randn(9, 4))


@pytest.mark.parametrize(
    "edit", [x if i % 8 == 0 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(EDITS)], ids=str
)
def test_an_edit_is_traced(edit, traces, imported):
    assert is_traced(traces, imported())
    assert is_traced(traces, imported(SOURCE.replace(*edit)))
    assert not is_traced(traces, imported())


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
    print("has onnx" * ("onnx" in sys.modules))
"""


def test_processes_that_start_together_compile_once_between_them(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(SCRIPT))
    with started(script, cwd=tmp_path) as first, started(script, cwd=tmp_path) as second:
        output = output_of(first) + output_of(second)
    assert (output.count("tracing"), output.count("lowering")) == (1, 2)
    assert "has onnx" in output and "has onnx" not in run_python(script, cwd=tmp_path)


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
