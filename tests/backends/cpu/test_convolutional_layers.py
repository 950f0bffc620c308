import copy
from functools import partial

import onnx
import pytest
import torch
import torch.nn.functional as F
from kernel_use import Calls, leaf, matches_eager, results_and_gradients, run_on_ort, running_on_ort
from torch import nn

from ort_strategy import Options, ORTModule, report
from ort_strategy.errors import ORTWarning
from ort_strategy.ops.batch_norm import NORMALISE
from ort_strategy.runtime.native import kernel_library

pytestmark = pytest.mark.skipif(
    getattr(kernel_library(), "isa", "portable") == "portable", reason="convolutions stay in torch here"
)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def unit(inputs, outputs, kernel=3, **settings):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **settings)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def small_resnet():
    block = Residual(unit(9, 9), unit(9, 9)[:2])
    return nn.Sequential(unit(3, 9, 5, stride=2), nn.MaxPool2d(3, 2, 1), block, nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Conv1d(3, 10, 5, 3), nn.MaxPool1d(2), nn.ConvTranspose1d(10, 4, 4, 2, 1)], (2, 3, 41)),
        (lambda: [nn.Conv2d(4, 6, (2, 3), padding="same", dilation=2, groups=2), nn.AvgPool2d(3, 2, 1)], (2, 4, 9, 7)),
        (lambda: [nn.ConvTranspose2d(6, 9, 3, (2, 3), 1, (1, 2), 3, dilation=2), nn.Conv2d(9, 2, 1)], (1, 6, 5, 4)),
        (lambda: [nn.Conv2d(2, 5, 1), nn.Conv2d(5, 3, 3, padding=(1, 2), padding_mode="reflect")], (2, 2, 4, 7)),
        (lambda: [nn.Conv3d(2, 5, 3, padding=1), nn.MaxPool3d(2), nn.AdaptiveAvgPool3d((1, 2, 2))], (2, 2, 4, 6, 7)),
        (lambda: [nn.Conv2d(3, 5, 3), nn.AdaptiveMaxPool2d(3), nn.AvgPool2d(2, 1)], (3, 9, 10)),
    ],
    ids=["1-D", "grouped", "transposed", "reflected", "3-D", "no batch"],
)
def test_layers_match_eager(layers, shape):
    forward, backward = matches_eager(nn.Sequential(*layers()), leaf(*shape))
    assert forward["Convolution"] == backward["Convolution"] == backward["ConvolutionFilterGrad"] > 0


def test_an_empty_batch_gives_gradients_of_zero():
    net, x = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.MaxPool2d(2)), leaf(0, 3, 9, 10)
    torch.testing.assert_close(run_on_ort(net, x)[0], results_and_gradients(net, [x]))


def test_an_image_is_transposed_only_where_it_enters(tmp_path):
    module = ORTModule(small_resnet(), Options(strict=True, save_onnx=tmp_path))
    module(torch.randn(4, 3, 22, 18)).sum().backward()
    nodes = [node for file in tmp_path.iterdir() for node in onnx.load(file).graph.node]
    made_by = {name: node for node in nodes for name in node.output}
    images = [made_by.get(name) for node in nodes if node.op_type.startswith("Conv") for name in node.input]
    kernels = [node for node in images if node and node.op_type == "FusedRows"]
    programs = [onnx.helper.get_node_attr_value(node, "program") for node in kernels]
    copies = [program for program in programs if program.count(b"\n") == 1]
    assert len(copies) == 2  # The input, once in each direction.
    assert "Transpose" not in {node.op_type for node in nodes}


def test_backward_repeats_batch_norms_and_needs_no_pooled_input():
    def large_tensors_saved(net):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
            net(x)
        return sum(tensor.numel() == 2 * 5 * 8 * 6 for tensor in saved.values())

    net, x = nn.Sequential(*unit(3, 5)[:2], nn.SiLU(), nn.MaxPool2d(2)), leaf(2, 3, 8, 6)
    module = ORTModule(net, Options(strict=True))
    torch.testing.assert_close(results_and_gradients(module, [x]), results_and_gradients(net, [x]), rtol=0, atol=1e-4)
    assert (large_tensors_saved(module), large_tensors_saved(net)) == (1, 3)


@pytest.mark.parametrize("affine", [False, True])
def test_a_repeated_batch_norm_can_run_in_torch(affine):
    x, (weight, bias) = torch.randn(4, 3, 5), torch.randn(2, 3) if affine else (None, None)
    expected, mean, scale = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    torch.testing.assert_close(NORMALISE(x, weight, bias, mean, scale), expected)


def test_training_follows_eager_through_changes_of_size_and_mode():
    eager = small_resnet()
    module = ORTModule(copy.deepcopy(eager), Options(strict=True))
    for training, *size in [(True, 4, 22, 18), (True, 3, 17, 25), (True, 2, 30, 21), (False, 4, 22, 18)]:
        x = leaf(size[0], 3, *size[1:])
        actual, expected = (results_and_gradients(net.train(training), [x]) for net in (module, eager))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(list(module.buffers()), list(eager.buffers()))
    assert eager[0][1].num_batches_tracked == 3
    assert report(module).ort_calls > 0


@pytest.mark.parametrize("layers", [[], [nn.Conv2d(1, 3, 1)]], ids=["alone", "after a convolution"])
def test_the_running_variance_is_unbiased_and_updated_once(layers):
    for layer in layers:
        nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    norm = nn.BatchNorm2d(3 if layers else 1, momentum=1.0)
    module = ORTModule(nn.Sequential(*layers, norm), Options(strict=True))
    module(torch.arange(4.0).view(1, 1, 2, 2))
    assert (norm.running_mean[0], norm.num_batches_tracked) == (1.5, 1)
    assert norm.running_var[0].item() == pytest.approx(5 / 3)
    assert report(module).ort_calls > 0


def test_max_pooling_has_torchs_indices_nan_and_infinity():
    x = torch.stack([torch.arange(4.0), torch.full((4,), -torch.inf), torch.tensor([1, torch.nan, 2, 3])])
    pool = partial(F.max_pool2d, kernel_size=2, return_indices=True)
    assert matches_eager(pool, x.view(1, 3, 2, 2).requires_grad_())[0]["MaxPool"] == 1


def test_channels_last_inputs_and_filters_give_eagers_strides():
    net = unit(3, 5).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 7, 6).to(memory_format=torch.channels_last).requires_grad_()
    assert matches_eager(net, x)[0]["Convolution"] == 1


def test_joining_cropping_and_normalising_images():
    def function(x, down, up, gain):
        y = F.conv2d(x, down, padding=1)
        z = F.conv_transpose2d(F.avg_pool2d(y, 2), up, stride=2)
        joined = torch.cat([F.pad(z, (1, 0)), y[:, 1:, :6]], 1)
        gated = joined * joined.mean((2, 3), keepdim=True).sigmoid()
        return F.layer_norm(gated.permute(0, 2, 3, 1), [7], gain).flatten(1), joined.softmax(1), y.amax((0, 2))

    matches_eager(function, leaf(2, 3, 7, 9), leaf(5, 3, 3, 3), leaf(5, 3, 2, 2), leaf(7), used=3, tolerance=2e-4)


def test_an_operator_in_torch_gets_saved_images_with_eagers_strides():
    @torch.library.custom_op("images::contiguous_product", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a.view(-1) * b.reshape(-1)).view(a.shape)

    product.register_fake(lambda a, b: torch.empty_like(a))
    product.register_autograd(
        lambda ctx, grad: (product(ctx.saved_tensors[1], grad), product(ctx.saved_tensors[0], grad)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    eager = Calls(lambda x, filters: product(y := F.conv2d(x, filters), y.sin()))
    module, inputs = ORTModule(eager), [leaf(2, 3, 5, 6), leaf(4, 3, 2, 2)]
    with pytest.warns(ORTWarning):
        actual = results_and_gradients(module, inputs)
    torch.testing.assert_close(actual, results_and_gradients(eager, inputs), rtol=1e-4, atol=1e-4)
    assert {fallback.op for fallback in report(module).fallbacks} == {"images.contiguous_product.default"}


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_runs_on_the_kernels(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.AvgPool2d(2), nn.Conv2d(5, 4, 1)).to(dtype)
    net[0].bias = None
    x = leaf(4, 3, 8, 9, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        actual, forward, _ = run_on_ort(net, x)
        expected = results_and_gradients(net, [x])
    assert forward["Convolution"] == 2
    for result, wanted in zip(actual, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert (result - wanted).norm() < 0.02 * wanted.norm()


def test_float64_convolutions_stay_in_torch():
    forward, _ = matches_eager(small_resnet().double(), leaf(2, 3, 12, 14, dtype=torch.float64), tolerance=1e-11)
    assert not {"Convolution", "MaxPool", "ChannelMoments"} & set(forward)


def test_an_image_smaller_than_the_filter_raises_as_in_eager():
    module = running_on_ort(nn.Conv2d(3, 4, 5), torch.randn(2, 3, 9, 9))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater than actual input size"):
        module(torch.randn(2, 3, 4, 9))


@pytest.mark.parametrize("affine", [True, False])
def test_a_group_norm_between_convolutions_is_neither_transposed_nor_saved(affine):
    net = nn.Sequential(nn.Conv2d(3, 12, 3), nn.GroupNorm(4, 12, affine=affine), nn.SiLU(), nn.Conv2d(12, 2, 3))
    for weight in net[1].parameters():
        nn.init.normal_(weight)
    x, saved = leaf(3, 3, 11, 9), []
    matches_eager(net, x, tolerance=1e-4)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        running_on_ort(net, x)
    assert [shape for shape in saved if shape.numel() == 3 * 12 * 9 * 7] == [(3, 9, 7, 12)]


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (1, 2, 3, 1, 4)])
def test_doubling_by_the_nearest_pixel_looks_up_no_positions(shape):
    forward, backward = matches_eager(lambda x: F.interpolate(x, scale_factor=2).mul_(3), leaf(*shape))
    assert forward["FusedRows"] and not {"Gather", "GatherAlong", "EmbeddingGrad"} & {*forward, *backward}
