"""Single operators at realistic sizes, forward and backward, on ONNX Runtime and in torch."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ort_strategy

_ROUNDS = 15
_ROWS, _WIDTH, _PICKS = 8192, 512, 65536


def _operands() -> dict[str, Tensor]:
    """An expression names the ones that it takes."""
    floats = {"x": (_ROWS, _WIDTH), "y": (_ROWS, _WIDTH), "edges": (_PICKS, 64), "nodes": (_ROWS, 64)}
    floats |= {"image": (8, 64, 64, 64), "volume": (2, 16, 24, 24, 24), "stack": (64, 128, 128), "vector": (_WIDTH,)}
    return {name: torch.rand(shape).add(0.01).div(1.02).requires_grad_() for name, shape in floats.items()} | {
        "double": torch.rand(_ROWS, _WIDTH, dtype=torch.float64, requires_grad=True),
        "rows": torch.randint(_ROWS, (_PICKS,)),
        "columns": torch.randint(_WIDTH, (_ROWS, 64)),
        "labels": torch.randint(_WIDTH, (_ROWS,)),
        "numbers": torch.randint(1, 1000, (_ROWS, _WIDTH)),
        "mask": torch.rand(_ROWS, _WIDTH) < 0.5,
    }


# One of each form that is not plain float32 arithmetic, which is all one kernel.
EXPRESSIONS = """
F.gelu(x) | F.mish(x) | F.softplus(x) | F.glu(x) | F.prelu(x, vector) | x.pow(y) | x.atan() | x.tan() | x.asin()
x.sinh() | x.round() | x.remainder(y) | x.fmod(y) | x.lerp(y, 0.3) | x.clamp(0.2, 0.8) | x.masked_fill(mask, 0)
torch.atan2(x, y) | x.softmax(0) | x.log_softmax(1) | x.logsumexp(1) | F.layer_norm(x, [512], vector) | F.normalize(x)
x.std(0) | x.sum(0) | x.amax(0) | x.max(1)[0] | x.argmax(1) | x.argmin(0) | x.prod(1) | x.cumsum(1) | x.cumsum(0)
mask.any(0) | F.cross_entropy(x, labels) | F.nll_loss(x, labels) | F.binary_cross_entropy(x, y.detach())
F.huber_loss(x, y) | F.kl_div(x, y, reduction='sum') | F.one_hot(labels, 512) | F.embedding(rows, nodes) | nodes[rows]
x[:, labels[:256]] | x[rows[:8192], labels] | x.index_select(1, labels[:256]) | x.gather(1, columns)
x.scatter(1, columns, 0.0) | x.take(rows) | x.scatter_add(1, columns, nodes) | nodes.index_add(0, rows, edges)
nodes.index_put((rows,), edges, accumulate=True) | nodes.scatter_add(0, rows[:, None].expand(-1, 64), edges)
nodes.gather(0, rows[:, None].expand(-1, 64)) | nodes.scatter_reduce(0, rows[:, None].expand(-1, 64), edges, 'amax')
x.index_fill(1, labels[:64], 0.0) | nodes.scatter_reduce(0, rows[:, None].expand(-1, 64), edges, 'mean')
x.scatter_reduce(1, columns, nodes, 'amax') | x.T.contiguous() | torch.cat([x, y]) | torch.cat([x, y], 1)
torch.stack([x, y], -1) | x.flip(1) | x.roll(3, 1) | x.tril() | x.repeat(2, 2) | x.repeat_interleave(2, 1)
x[:, ::2].clone() | x.unfold(1, 8, 4).clone() | stack.diagonal(0, 1, 2).clone() | F.pad(image, [1] * 4)
F.pad(image, [1] * 4, 'reflect') | F.pad(image, [1] * 4, 'replicate') | F.pixel_shuffle(image, 2)
F.interpolate(image, scale_factor=2) | F.interpolate(image, scale_factor=2, mode='bilinear') | F.unfold(image, 3)
F.interpolate(image, scale_factor=2, mode='bicubic') | F.interpolate(volume, scale_factor=2, mode='trilinear')
F.max_pool2d(image, 3, 2) | F.avg_pool2d(image, 2) | F.adaptive_avg_pool2d(image, 7) | F.max_pool3d(volume, 2)
F.group_norm(image, 8) | F.instance_norm(image) | F.batch_norm(image, None, None, training=True) | F.dropout(x)
x @ y[:512] | x @ vector | stack @ stack | torch.outer(vector, vector) | double @ double[:512] | double.exp()
double.softmax(1) | double.sum(0) | numbers + numbers | numbers // 7 | numbers % 7 | numbers.sum(1)
numbers.cumsum(1) | numbers.eq(3)
"""


class _Expression(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *operands: Tensor) -> Tensor:
        return self.function(*operands)


def expressions() -> list[str]:
    return [each.strip() for line in EXPRESSIONS.strip().splitlines() for each in line.split(" | ")]


def speed(expression: str) -> tuple[float, float, bool]:
    """Torch's time over ORT's, torch's time, and whether the graph has torch's kernel for any of it."""
    torch.manual_seed(0)
    used = compile(expression, "<operator>", "eval").co_names
    operands = {name: x for name, x in _operands().items() if name in used}
    eager = _Expression(eval(f"lambda {', '.join(operands)}: {expression}", {"torch": torch, "F": F}))
    wrapped, result = ort_strategy.ORTModule(eager), eager(*operands.values())
    gradient, leaves = torch.ones_like(result), [x for x in operands.values() if x.requires_grad]

    def seconds(module: Any) -> float:
        start = time.perf_counter()
        if (y := module(*operands.values())).requires_grad:
            torch.autograd.grad(y, leaves, gradient, allow_unused=True)
        return time.perf_counter() - start

    with warnings.catch_warnings(action="ignore", category=ort_strategy.ORTWarning):
        rounds = [(seconds(eager), seconds(wrapped)) for _ in range(3 + _ROUNDS)][-_ROUNDS:]
    ratio, torchs = statistics.median(a / b for a, b in rounds), statistics.median(a for a, _ in rounds)
    return ratio, torchs, ort_strategy.report(wrapped).torch_nodes > 0
