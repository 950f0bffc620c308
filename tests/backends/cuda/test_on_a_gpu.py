"""What only hardware can show: streams, memory, settings, failed assertions and CUDA graphs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, step
from gpu_kit import assert_trains_as_eager, distance, gradients, needs_gpu
from kernel_use import Calls, running_on_ort
from launching import run_python
from tiny_language_models import tiny_model, token_batches
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ort_strategy import ORTModule, report
from ort_strategy.backends import CudaBackend

pytestmark = needs_gpu


class Loss(nn.Module):
    def __init__(self, family, **settings):
        super().__init__()
        self.net = tiny_model(family, **settings)

    def forward(self, ids, mask):
        return (self.net(input_ids=ids, attention_mask=mask, labels=ids).loss,)


def tokens():
    return [(batch["input_ids"].cuda(), batch["attention_mask"].cuda()) for batch in token_batches()][:2]


def launches_of(function):
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "Launch" in event.name and event.name.startswith("cu")]


@pytest.mark.parametrize("index", [0, 1])
def test_each_gpu_trains_without_becoming_the_current_one(index):
    if index >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    pair = Pair(Net().cuda(index), strict=True)
    for rows in (5, 9):
        pair.check(torch.randn(rows, 4, device=f"cuda:{index}"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
)
def test_attention_with_dropout_is_eagers_very_kernel(kernel):
    def attend(x):
        q, k, v = (x * 2).view(2, 128, 3, 4, 64).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True).transpose(1, 2).flatten(2)

    module, results = ORTModule(Calls(attend), {"strict": True}), []
    x = torch.randn(2, 128, 768, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for function in (module, attend):
        torch.manual_seed(0)
        with sdpa_kernel(kernel):
            y = function(x)
        results.append((y, *torch.autograd.grad(y.float().square().sum(), x)))
    assert torch.equal(results[0][0], results[1][0])
    assert distance(results[0][1], results[1][1]) < 1e-2
    assert report(module).ort_calls == 2


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_a_steady_step_never_waits_on_the_host(family):
    module, batches = ORTModule(Loss(family, dropout=0.1).cuda(), {"strict": True}), tokens()
    gradients(module, batches, torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients(module, batches, torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report(module).ort_calls == 4 * len(batches)


def test_checkpointing_and_a_memory_budget():
    model = Loss("llama").cuda().train()
    assert_trains_as_eager(model, tokens(), torch.bfloat16, memory_budget=0.3)
    model.net.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_as_eager(model, tokens(), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loss_has_eagers_dtype_under_autocast(dtype):
    x, labels = torch.randn(6, 9, device="cuda", dtype=dtype), torch.randint(9, (6,), device="cuda")
    with torch.autocast("cuda", dtype):
        actual, expected = running_on_ort(F.cross_entropy, x, labels)(x, labels), F.cross_entropy(x, labels)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0)


def test_a_recurrent_layer_keeps_cudnn():
    pair = Pair(Net(lambda self, h: self.lstm(h)[0], lstm=nn.LSTM(8, 8)).cuda())
    pair.eager.lstm.flatten_parameters()
    pair.check(x := torch.randn(5, 2, 4, device="cuda"))
    with torch.profiler.profile() as profile:
        pair.ort(x)
    assert "aten::_cudnn_rnn" in {event.name for event in profile.events()}


def test_tf32_is_used_exactly_when_torch_would():
    x = torch.randn(256, 256, device="cuda")
    module, results = running_on_ort(lambda x: x @ x + 1, x), []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        results.append(module(x))
        assert torch.equal(results[-1], x @ x + 1)
    assert not torch.equal(*results)


def test_deterministic_mode_repeats_a_step_bit_for_bit(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    module, batches, results = ORTModule(Loss("gpt2", dropout=0.1).cuda(), {"strict": True}), tokens(), []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(3):
            torch.manual_seed(0)
            results.append(gradients(module, batches, torch.bfloat16))
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            ORTModule(nn.AdaptiveAvgPool2d(3))(torch.randn(2, 2, 7, 7, device="cuda").requires_grad_()).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_results_live_in_torchs_memory():
    pair, x = Pair(nn.Sequential(nn.Linear(4, 1024), nn.Tanh()).cuda()), torch.randn(1024, 4, device="cuda")
    pair.check(x)
    before = torch.cuda.memory_allocated()
    y = pair.ort(x)
    assert torch.cuda.memory_allocated() - before == y.nbytes
    del y
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("least_stage_bytes", [2**20, 1])
def test_work_goes_on_the_current_stream(monkeypatch, least_stage_bytes):
    monkeypatch.setattr(CudaBackend, "least_stage_bytes", least_stage_bytes)
    pair, x = Pair(Net().cuda(), strict=True), torch.randn(5, 4, device="cuda")
    pair.check(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**9)
        pair.check(late.copy_(x))


def test_running_out_of_memory_in_torchs_kernel_is_its_error_and_training_goes_on():
    pair, x = Pair(nn.Linear(4, 2**20).cuda()), torch.randn(5, 4, device="cuda")
    pair.check(x)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        pair.ort(torch.randn(2**20, 4, device="cuda"))
    pair.check(x)


def test_a_tensor_of_more_than_four_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB")
    rows, columns = (torch.randn(2**16 + 8, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    module = running_on_ort(lambda a, b: a[:, None] * b, rows[:8], columns[:16])
    y = module(rows, columns)
    for row in (0, 2**15 + 1, -1):
        assert torch.equal(y[row], rows[row] * columns)
    del y
    torch.cuda.empty_cache()


BAD_INDEX = """
import torch, ort_strategy
module = ort_strategy.ORTModule(torch.nn.{}.cuda(), dict(strict=True))
inputs = [torch.randn(2, 5, device="cuda")][:{}]
module(*inputs, torch.tensor([1, 2], device="cuda"))
print("sessions:", ort_strategy.report().ort_calls)
try:
    module(*inputs, torch.tensor([1, 7], device="cuda")).sum().item()
except RuntimeError as error:
    print("raised:", error)
"""


@pytest.mark.parametrize(("layer", "inputs"), [("Embedding(5, 3)", 0), ("CrossEntropyLoss()", 1)])
def test_a_bad_index_is_torchs_assertion(tmp_path, layer, inputs):
    output = run_python("-c", BAD_INDEX.format(layer, inputs), cwd=tmp_path)
    assert "sessions: 1" in output and "raised: CUDA error: device-side assert triggered" in output


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_cuda_graphs_train_as_launches_do_with_fewer_of_them(family):
    plain, batches, changes = Loss(family, dropout=0.1, attn_implementation="eager").cuda(), tokens(), []
    start = nn.utils.parameters_to_vector(plain.parameters()).detach()
    modules = [ORTModule(copy.deepcopy(plain), {"strict": True, "cuda_graphs": graphs}) for graphs in (False, True)]
    for module in modules:
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(5):
            gradients(module, batches)
            optimizer.step()
        changes.append(nn.utils.parameters_to_vector(module.parameters()).detach() - start)
    assert distance(*changes) < 1e-4
    usual, replayed = (launches_of(lambda module=module: gradients(module, batches)) for module in modules)
    assert replayed.count("cudaGraphLaunch") == 2 * len(batches)
    assert len(replayed) < len(usual) / 2


def test_each_replay_has_results_of_its_own_and_follows_a_moved_parameter():
    pair = Pair(Net().cuda(), strict=True, cuda_graphs=True)
    xs = [torch.randn(5, 4, device="cuda") for _ in range(5)]
    for x in xs:
        pair.check(x)
    assert "cudaGraphLaunch" in launches_of(lambda: step(pair.ort, xs[0]))
    outcomes = []
    for model in (pair.ort, pair.eager):
        ys = [model(x) for x in xs]
        outcomes.append([ys, torch.autograd.grad(sum(y.square().sum() for y in ys), list(model.parameters()))])
    torch.testing.assert_close(*outcomes)
    for model in pair:
        model.first.weight.data = model.first.weight.data * 2
    pair.check(xs[0])


def test_a_triton_kernel_runs_between_two_graphs():
    triton = pytest.importorskip("triton")

    @triton.jit
    def double(x, count, BLOCK: triton.language.constexpr):
        places = triton.language.arange(0, BLOCK)
        triton.language.store(x + places, 2 * triton.language.load(x + places, places < count), places < count)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            double[(1,)](y := x.clone(), y.numel(), 64)
            return y

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    pair = Pair(Net(lambda self, h: Double.apply(h)).cuda())
    pair.check(torch.randn(5, 4, device="cuda"))
    assert "A Triton kernel" in str(pair.report)
