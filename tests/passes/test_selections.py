import onnx
import pytest
import torch
import torch.nn.functional as F
from kernel_use import Calls, leaf, matches_eager, results_and_gradients
from torch.utils.flop_counter import FlopCounterMode

from ort_strategy import Options, ORTModule
from ort_strategy.passes.selections import select_early

BATCH, LENGTH, WIDTH = 3, 5, 7


def block(x, weight):
    hidden = F.layer_norm(x + F.gelu(F.linear(x, weight, weight[0])) * weight[:LENGTH], (WIDTH,), weight[1])
    return F.dropout(hidden - weight[2], 0.5, False)


def rows_multiplied(function, may_redraw=False):
    """Asserts that the rewritten graph matches eager, and counts the rows of its products in units of the batch."""
    counter = FlopCounterMode(display=False)

    def backend(module, _):
        select_early(module, may_redraw)

        def run(*arguments):
            with counter:
                return module(*arguments)

        return run

    torch.compiler.reset()
    inputs = leaf(BATCH, LENGTH, WIDTH), leaf(WIDTH, WIDTH)
    actual = results_and_gradients(Calls(torch.compile(function, backend=backend, fullgraph=True)), inputs)
    expected = results_and_gradients(Calls(function), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=False)
    assert actual[0].stride() == expected[0].stride()
    return counter.get_total_flops() / (2 * BATCH * WIDTH * WIDTH)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: block(x, w)[:, 0] * 2,
        lambda x, w: block(x, w)[1:, -1, ::2] * 2,
        lambda x, w: block(x, w)[:, 3, 2] * 2,
        lambda x, w: (y := block(x, w))[:, 2] + y[:, 2, :],
        lambda x, w: F.dropout((block(x, w) + x[:, :1])[:, 4], 0.0) * 2,
    ],
    ids=["first", "last", "two indices", "twice", "broadcast"],
)
def test_only_the_selected_position_is_computed(function):
    assert rows_multiplied(function) == 1


def changed_in_place(x, weight):
    y = F.linear(x, weight)
    return F.relu(y, inplace=True)[:, 0] + y.sum(1)


def reshaped_in_place(x, weight):
    y = x * 3
    return (F.linear(x, weight) + y)[:, 2] * 2, y.unsqueeze_(-2)


def dropped_without_gradients(x, weight):
    y = F.linear(x, weight)
    with torch.no_grad():
        same = F.dropout(y, 0.5, False)
    return (same * weight[0])[:, 1] * 2


def copied_and_changed(x, weight):
    first = F.dropout(block(x, weight)[:, 0], 0.5, False)
    return first.contiguous().add_(1) * first


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: block(x, w)[:, 0],
        lambda x, w: block(x, w)[:, :, 0] * 2,
        lambda x, w: (y := block(x, w))[:, 0] + y[:, 1],
        lambda x, w: ((y := block(x, w))[:, 0] * 2, y),
        lambda x, w: F.layer_norm(block(x, w), (LENGTH, WIDTH))[:, 0] * 2,
        lambda x, w: F.dropout(block(x, w), 0.5)[:, 0] * 2,
        changed_in_place,
        copied_and_changed,
        reshaped_in_place,
        pytest.param(
            dropped_without_gradients,
            marks=pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo leaves out a dropout that is off"),
        ),
    ],
    ids=["strides", "feature", "two", "returned", "norm", "eager's draws", "in place", "copied", "reshaped", "no_grad"],
)
def test_everything_is_computed_where_it_could_show(function):
    assert rows_multiplied(function) == LENGTH


def test_a_classifier_matches_eager_and_keeps_one_position_for_backward(tmp_path):
    def classifier(x, weight):
        return F.linear(block(x, weight)[:, 0], weight)

    inputs = leaf(BATCH, LENGTH, WIDTH), leaf(WIDTH, WIDTH)
    matches_eager(classifier, *inputs, tolerance=1e-4)
    ORTModule(Calls(classifier), Options(save_onnx=tmp_path))(*inputs)
    outputs = [value for file in tmp_path.glob("*.onnx") for value in onnx.load(file).graph.output]
    sizes = {dim.dim_value for value in outputs for dim in value.type.tensor_type.shape.dim}
    assert WIDTH in sizes
    assert sizes.isdisjoint({LENGTH, BATCH * LENGTH})
