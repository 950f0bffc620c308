"""The report's shares of arithmetic, with torch's own count of an eager step as the referee."""

import copy
import linecache
import warnings

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, step
from kernel_use import Calls
from lightning import Fabric
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ort_strategy import ORTModule, UnsupportedError, report
from ort_strategy.errors import ORTWarning

pytestmark = pytest.mark.filterwarnings("ignore:These run in torch")


@torch.compiler.disable
def in_python(x, weight):
    return F.linear(x, weight)


@torch.library.custom_op("arithmetic_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.t()


gram.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[0]))


def partly_outside(width):
    """Its products in Python have `8 * width` weights, and the others 56."""
    weight = nn.Parameter(torch.randn(width, 8))
    return Net(lambda self, h: in_python(h, self.weight)[:, :8], weight=weight)


def eager_count(model, x):
    with FlopCounterMode(display=False) as counter:
        step(copy.deepcopy(model), x)
    return counter.get_total_flops()


def products_left(model, x):
    with torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
        step(model, x)
    return sum(event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Net, (5, 4)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ConvTranspose2d(4, 6, 2, 2)), (2, 3, 9, 9)),
    ],
    ids=["products", "convolutions"],
)
def test_a_whole_graph_has_eagers_count(build, shape):
    model, x = build(), torch.randn(shape, requires_grad=True)
    wrapped = ORTModule(model)
    step(wrapped, x)
    assert report(wrapped).arithmetic.total == eager_count(model, x)
    assert report(wrapped).arithmetic.outside == 0


@pytest.mark.filterwarnings("ignore:.*outside any graph")
@pytest.mark.parametrize("width", [8, 200])
def test_code_that_was_never_captured_counts(width):
    model, x = partly_outside(width), torch.randn(5, 4)
    wrapped = ORTModule(model)
    step(wrapped, x)
    found = report(wrapped)
    assert found.arithmetic.outside == products_left(wrapped, x)
    assert found.arithmetic.total == eager_count(model, x)
    assert str(found).startswith(f"Arithmetic: {100 * found.arithmetic.on_ort // eager_count(model, x)}% on ONNX")
    assert "aten::linear" in {fallback.op for fallback in found.fallbacks}


def test_torchs_kernels_inside_a_graph_are_shown_apart():
    wrapped = ORTModule(Calls(lambda x, y: (gram(x @ x), F.conv1d(y, y))))
    wrapped(torch.randn(4, 4), torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True))[1].sum().backward()
    work = report(wrapped).arithmetic
    assert (work.on_ort, work.in_torch_kernels, work.outside) == (128, 3 * (128 + 120), 0)


def test_strict_refuses_work_outside_graphs_unless_it_is_excluded():
    with pytest.raises(UnsupportedError, match=r"strict is set, and 9\d% .* outside any graph.*test_arithmetic.py"):
        ORTModule(partly_outside(200), {"strict": True})(torch.randn(5, 4))
    excluding = ORTModule(Net(), {"strict": True, "exclude": "first"})
    step(excluding, torch.randn(5, 4))
    assert report(excluding).arithmetic.outside > report(excluding).arithmetic.on_ort > 0


@pytest.mark.parametrize(("build", "count"), [(lambda: partly_outside(200), 1), (Net, 0)])
def test_a_model_that_mostly_runs_in_torch_gets_one_warning(build, count):
    wrapped = ORTModule(build())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(4):
            step(wrapped, torch.randn(5, 4))
    assert sum(each.category is ORTWarning and "outside any" in str(each.message) for each in caught) == count


def test_the_users_own_profile_is_left_alone():
    wrapped = ORTModule(Net())
    with torch.profiler.profile() as profile:
        step(wrapped, torch.randn(5, 4))
    assert "ORTFunction" in {event.name for event in profile.events()}
    assert report(wrapped).arithmetic is None and "not sampled" in str(report(wrapped))
    step(wrapped, torch.randn(5, 4))
    assert report(wrapped).arithmetic.on_ort > 0


class Untraceable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x @ x.t() @ x * x.max().item()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Head(nn.Module):
    def forward(self, x):
        return Untraceable.apply(x)


def test_the_costliest_place_comes_first_with_its_line_and_its_cure():
    wrapped = ORTModule(nn.Sequential(nn.Linear(4, 4), Head(), partly_outside(200)))
    step(wrapped, torch.randn(5, 4))
    found = report(wrapped)
    net, head = found.places
    assert (net.name, head.name) == ("Net", "Head")
    assert net.share + head.share == pytest.approx(found.arithmetic.outside / found.arithmetic.total)
    assert "under this call" in net.cure and "autograd.Function" in head.cure
    file, line = head.source.rsplit(":", 1)
    assert ".item()" in linecache.getline(file, int(line))
    assert str(found).index(net.cure) < str(found).index(head.cure) < str(found).index("ORT nodes")


class Projection(torch.autograd.Function):
    """Its backward cannot be traced."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        gradient = torch.from_numpy(gradient.contiguous().numpy()) if gradient.isfinite().all() else gradient
        return gradient @ weight, gradient.t() @ x


@pytest.mark.parametrize("decorate", [lambda forward: forward, torch.amp.custom_fwd(device_type="cpu")])
def test_the_backward_of_a_function_that_was_not_captured_counts(decorate):
    function = type("Decorated", (Projection,), {"forward": staticmethod(decorate(Projection.forward))})
    model = Net(lambda self, h: function.apply(h, self.weight)[:, :8], weight=nn.Parameter(torch.randn(200, 8)))
    x = torch.randn(5, 4)
    expected, model = eager_count(model, x), ORTModule(model)
    with pytest.warns(ORTWarning, match="runs in torch"):
        for _ in range(3):
            step(model, x)
    found = report(model).arithmetic
    assert (found.outside, found.total) == (products_left(model, x), expected)


@pytest.mark.parametrize("entry", ["ORTModule", "Fabric"])
def test_double_backward_counts_as_torchs_and_says_why(entry):
    fabric = Fabric(accelerator="cpu", strategy="ort")
    plain = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
    model = ORTModule(plain) if entry == "ORTModule" else fabric.setup_module(plain)

    def penalise():
        x = torch.randn(5, 16, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (Tensor.backward if entry == "ORTModule" else fabric.backward)(slope.square().sum())

    with pytest.warns(ORTWarning, match="create_graph=True.*ORT_STRATEGY_EXCLUDE"):
        for _ in range(3):
            penalise()
    with torch.profiler.profile(with_flops=True) as profile:
        penalise()
    found = report(model)
    assert found.arithmetic.outside == pytest.approx(sum(x.flops for x in profile.events() if "mm" in x.name), rel=0.25)
    assert len(found.places) == 1


def test_the_cure_for_a_line_of_an_installed_library_is_first_a_setting():
    namespace = {"in_python": in_python}
    exec(
        compile("def project(self, h): return in_python(h, self.weight)[:, :8]", "site-packages/x.py", "exec"),
        namespace,
    )
    wrapped = ORTModule(Net(namespace["project"], weight=nn.Parameter(torch.randn(8, 8))))
    step(wrapped, torch.randn(5, 4))
    assert report(wrapped).places[0].cure.startswith("That line is a library's, so look for a setting")


def test_work_that_is_all_inside_backward_is_reported():
    model = Net()
    wrapped, x = ORTModule(model), torch.randn(5, 4, requires_grad=True)
    torch.utils.checkpoint.checkpoint(wrapped, x, use_reentrant=True).sum().backward()
    assert report(wrapped).arithmetic.on_ort > 0 == report(wrapped).arithmetic.outside
