"""The report and `strict` count what a step does between the calls of its models."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState
from lightning import Fabric
from lightning_kit import Classifier, loader, trainer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ort_strategy import ORTFabricStrategy, ORTModule, ORTStrategy, UnsupportedError, report
from ort_strategy.callbacks import ORTCallback
from ort_strategy.diagnostics.history import step_from_history
from ort_strategy.diagnostics.statistics import Statistics
from ort_strategy.errors import ORTWarning

BETWEEN = "between the calls of modules"


class TiedInItsStep(Classifier):
    def logits(self, x):
        wide = self.net[0].weight.repeat(20, 1)
        return self.net(x) + ((x @ wide.T) @ wide)[:, :3]


def test_products_between_the_calls_of_a_steps_modules_count():
    model = TiedInItsStep()
    with pytest.warns(ORTWarning, match="between the calls of modules.*into a module's forward"):
        trainer("ort").fit(model, loader())
    assert report(model).arithmetic.outside == 2 * 3 * 2 * 4 * 6 * 200
    with pytest.raises(UnsupportedError, match="between the calls of modules"):
        trainer(ORTStrategy({"strict": True})).fit(TiedInItsStep(), loader())
    whole = TiedInItsStep()
    trainer(ORTStrategy({"capture": "step", "strict": True})).fit(whole, loader())
    assert report(whole).arithmetic.outside == 0


def test_the_history_of_a_loss_has_eagers_count():
    x, filters, heads = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 9, 9), (4, 3, 3, 3), (2, 5, 6)])
    with FlopCounterMode(display=False) as counter:
        loss = F.conv2d(x, filters, stride=2).sum() + (heads @ heads.mT).sum() + F.linear(heads, torch.ones(7, 6)).sum()
        loss.backward()
    assert step_from_history([loss.grad_fn], Statistics()).between_calls.outside.total() == counter.get_total_flops()


def test_the_products_of_a_method_around_the_captured_call_count():
    class WithLoss(nn.Linear):
        def loss(self, x):
            return (self(x) @ torch.ones(8, 400)).sum()

    with pytest.raises(UnsupportedError, match="runs in torch, outside any graph"):
        ORTModule(WithLoss(8, 8), {"strict": True}).loss(torch.randn(4, 8))


def test_products_in_a_fabric_loop_count_once_for_all_its_models():
    fabric = Fabric(accelerator="cpu", strategy="ort")
    first, second = models = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    first, second = fabric.setup_module(first), fabric.setup_module(second)
    with pytest.warns(ORTWarning, match="between the calls of modules"):
        for _ in range(2):
            fabric.backward((second(first(torch.randn(4, 8))) @ torch.ones(8, 400)).sum())
    assert report(models).arithmetic.outside == 2 * 2 * 4 * 8 * 400
    assert report(models).arithmetic.on_ort > 0
    first(torch.randn(4, 8)).sum().backward()  # Fabric allows that unless the strategy has a backward of its own.


class Distilled(Classifier):
    """Its teacher is hidden in a list, as is usual to keep one out of checkpoints."""

    def __init__(self, wrap=lambda teacher: teacher):
        super().__init__()
        self.teachers = [wrap(nn.Linear(6, 900))]

    def logits(self, x):
        with torch.no_grad():
            target = self.teachers[0](x)
        return self.net(x) - target[:, :3]


@pytest.mark.parametrize("way", ["strategy", "callback"])
def test_a_teacher_counts_under_lightning(way):
    def fit(model, **options):
        given = (ORTStrategy(options), {}) if way == "strategy" else ("auto", {"callbacks": [ORTCallback(options)]})
        trainer(given[0], **given[1]).fit(model, loader())
        assert "training_step" not in vars(model)
        return report(model)

    with pytest.warns(ORTWarning, match=f"{BETWEEN}.*teacher, in an ORTModule"):
        found = fit(Distilled())
    assert found.arithmetic.outside == 2 * 4 * 6 * 900 and "not counted" not in str(found)
    with pytest.raises(UnsupportedError, match=BETWEEN):
        fit(Distilled(), strict=True)
    cured = Distilled(ORTModule)
    assert fit(cured, strict=True).arithmetic.outside == 0
    assert report(cured.teachers[0]).arithmetic.on_ort == 2 * 4 * 6 * 900


@pytest.mark.filterwarnings("ignore:.*outside any graph")
def test_a_step_that_runs_its_own_backward_counts_once():
    class Manual(TiedInItsStep):
        def training_step(self, batch, index):
            self.manual_backward(self.logits(batch[0]).sum())
            self.optimizers().step()

    model, automatic = Manual(), TiedInItsStep()
    model.automatic_optimization = False
    for each in (model, automatic):
        trainer("ort").fit(each, loader())
    assert report(model).arithmetic == report(automatic).arithmetic


@pytest.mark.parametrize("where", ["training_step", "forward"])
def test_a_profiler_may_start_in_a_sampled_step(where):
    profiles = []

    @torch.compiler.disable
    def profile(*_):
        with torch.profiler.profile() as profiler:
            torch.ones(2, 2).mm(torch.ones(2, 2))
        profiles.append({event.name for event in profiler.events()})

    class Profiled(Classifier):
        def logits(self, x):
            if where == "training_step":
                profile()
            return self.net(x)

    model = Profiled()
    if where == "forward":
        model.net.register_forward_hook(profile)
    trainer("ort").fit(model, loader())
    assert profiles and all("aten::mm" in names for names in profiles)
    assert report(model).ort_calls > 0


@pytest.mark.parametrize("way", ["flag", "wrapped"])
def test_a_teacher_counts_under_the_trainer_of_transformers(way, tmp_path, monkeypatch):
    class Distiller(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = teacher(inputs["input"])
            return F.mse_loss(model(inputs["input"]), target[:, :3])

    def fit():
        AcceleratorState._reset_state(reset_partial_state=True)
        model = ORTModule(nn.Linear(6, 3)) if way == "wrapped" else nn.Linear(6, 3)
        flag = {"torch_compile_backend": "onnxrt"} if way == "flag" else {}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=4, save_strategy="no", **flag)
        Distiller(model, arguments, train_dataset=[{"input": x} for x in torch.randn(32, 6)]).train()
        return report(model)

    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    teacher = nn.Linear(6, 900)
    with pytest.warns(ORTWarning, match=BETWEEN):
        work = fit().arithmetic
    assert work.outside == 2 * 8 * 6 * 900 and work.on_ort > 0
    monkeypatch.setenv("ORT_STRATEGY_STRICT", "1")
    with pytest.raises(UnsupportedError, match=BETWEEN):
        fit()
    teacher = ORTModule(teacher)
    assert fit().arithmetic.outside == 0
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_head_beside_a_wrapped_module_counts_and_an_unrelated_model_does_not():
    body, head, unrelated = ORTModule(nn.Linear(8, 8), {"strict": True}), nn.Linear(8, 400), nn.Linear(8, 900)
    x = torch.randn(4, 8)
    with pytest.warns(ORTWarning, match=BETWEEN):  # Not an error: the user has chosen what to wrap.
        for _ in range(2):
            unrelated(x).sum().backward()
            head(body(x)).sum().backward()
    with torch.profiler.profile(with_flops=True) as profile:
        head(body(x)).sum().backward()
    assert report(body).arithmetic.outside == sum(each.flops for each in profile.events() if "mm" in each.name)
    assert "no gradient between the model's calls" in str(report(body))


def test_blocks_that_are_wrapped_one_by_one_are_judged_together():
    model = nn.Sequential(*(ORTModule(nn.Linear(8, 8)) for _ in range(3)), nn.Linear(8, 12))
    with warnings.catch_warnings(action="error", category=ORTWarning):
        for _ in range(3):
            model(torch.randn(4, 8)).sum().backward()
    assert report(model).arithmetic.outside == 3 * 2 * 4 * 8 * 12
    assert report(model[0]).arithmetic.outside == 0


def test_strict_refuses_products_in_a_fabric_loop():
    fabric = Fabric(accelerator="cpu", strategy=ORTFabricStrategy({"strict": True}))
    loss = (fabric.setup_module(nn.Linear(8, 8))(torch.randn(4, 8)) @ torch.ones(8, 400)).sum()
    with pytest.raises(UnsupportedError, match=BETWEEN):
        fabric.backward(loss)


class WithExtraWork(Classifier):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def logits(self, x):
        self.extra(self, x)
        return self.net(x)


def labelled(_, x):
    with torch.profiler.record_function("attention"):
        return x + 1


@pytest.mark.parametrize(
    "extra",
    [
        labelled,
        lambda _, x: torch.sparse.mm(torch.eye(400).to_sparse(), x.repeat(100, 1)),
        lambda _, x: torch.eye(400).to_sparse_csr() @ x.repeat(100, 1),
        lambda self, x: self.global_step or x @ torch.ones(6, 900),
        lambda self, x: wide_on_ort(x.repeat(1 + self.global_step, 1)),
    ],
    ids=["a label", "sparse", "csr", "once", "compiled"],
)
def test_strict_accepts_what_is_no_dense_work_of_torchs_in_a_usual_step(extra):
    model = WithExtraWork(extra)
    trainer(ORTStrategy({"strict": True})).fit(model, loader())
    assert report(model).arithmetic.outside == 0 and "not counted" not in str(report(model))


@torch.compile(backend="ort")
def wide_on_ort(x):
    return x @ torch.ones(6, 900)


def test_an_excluded_child_counts_though_it_has_no_gradient():
    model = WithExtraWork(torch.no_grad()(lambda self, x: self.teacher(x)))
    model.teacher = nn.Linear(6, 900)
    trainer(ORTStrategy({"exclude": "teacher", "strict": True})).fit(model, loader())
    assert report(model).arithmetic.outside == 2 * 4 * 6 * 900


def test_a_module_counts_as_often_as_a_step_calls_it():
    cell, head = nn.Linear(8, 8), nn.Linear(8, 2)

    def unroll(cell):
        states = itertools.accumulate(range(30), lambda x, _: cell(x), initial=torch.randn(4, 8, requires_grad=True))
        sum(head(x).sum() for x in states).backward()

    with FlopCounterMode(display=False) as counter:
        unroll(cell)
    unroll(wrapped := ORTModule(cell))
    assert report(wrapped).arithmetic.total == counter.get_total_flops()
    assert report(wrapped).arithmetic.outside == 31 * 3 * 2 * 4 * 8 * 2


def test_steps_that_call_different_models_are_not_added_up():
    blocks, head = nn.ModuleList(ORTModule(nn.Linear(8, 8)) for _ in range(2)), nn.Linear(8, 2)
    for called in (blocks, blocks[:1]):
        head(nn.Sequential(*called)(torch.randn(4, 8))).sum().backward()
    assert report(blocks).arithmetic.outside == 3 * 2 * 4 * 8 * 2


class Convolution1D(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)


@pytest.mark.parametrize(
    "after",
    [
        Convolution1D.apply,
        lambda h: torch.sparse.mm(torch.eye(4).to_sparse(), h),
        lambda h: torch.bmm(*(torch.nested.as_nested_tensor([x]) for x in (h, h.T))).to_padded_tensor(0),
    ],
    ids=["a Function", "sparse", "nested"],
)
def test_a_history_may_hold_what_only_looks_like_a_dense_product(after):
    wrapped = ORTModule(nn.Linear(8, 8))
    after(wrapped(torch.randn(4, 8))).sum().backward()
    assert report(wrapped).arithmetic.outside == 0 < report(wrapped).arithmetic.on_ort
