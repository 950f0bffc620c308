"""Random graphs of primitives on small integers, so that fused results must equal torch's exactly."""

import operator
import random

import sympy
import torch
from native_nodes import run_node

from ort_strategy import Options
from ort_strategy.ir import POINTWISE, REDUCTIONS, Prim, TensorType, numel
from ort_strategy.ops import Builder, Tensor
from ort_strategy.passes.scheduling import schedule
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.native import kernel_library
from ort_strategy.runtime.sizes import evaluate

BATCH = sympy.Symbol("batch", integer=True, nonnegative=True)


class RandomGraph:
    """Each method adds a primitive that reads `x`, and gives it together with torch's value for it."""

    def __init__(self, seed, backend):
        self.random = random.Random(seed)
        self.bindings = {BATCH: self.random.choice([0, 1, 3, 3, 67])}
        self.generator = torch.Generator().manual_seed(seed)
        self.g = Builder(backend)
        self.arguments = []
        self.values = dict([self.input(self.random.choice([(BATCH, 4, 6), (BATCH, 2, 3, 18), (5, BATCH), (34,)]))])

    def grow(self):
        steps = [self.binary] * 6 + [self.reduce, self.reshape, self.slice, self.concat] * 2
        steps += [self.permute, self.expand, self.select, self.round, self.mask, self.unfused]
        x = self.random.choice(list(self.values)[-5:])
        result, value = self.random.choice(steps)(x, self.values[x])
        if value.abs().sum() < 2**23 and value.numel() < 50_000:
            self.values[result] = value

    def concrete(self, shape):
        return [evaluate(size, self.bindings) for size in shape]

    def argument(self, value, shape):
        self.g.graph.inputs.append(Tensor(TensorType(value.dtype, tuple(shape), self.g.backend.device), g=self.g))
        self.arguments.append(value.to(self.g.backend.device))
        return self.g.graph.inputs[-1]

    def input(self, shape):
        value = torch.randint(-3, 4, self.concrete(shape), generator=self.generator).float()
        return self.argument(value, shape), value

    def partner(self, x):
        """Something that broadcasts to `x`, mostly from the graph so far."""
        if self.random.random() < 0.25:
            return self.input([self.random.choice([size, size, 1]) for size in x.shape])
        fitting = [
            y
            for y in self.values
            if y.rank == x.rank and all(a in (1, b) for a, b in zip(y.shape, x.shape, strict=True))
        ]
        y = self.random.choice(fitting)
        return y, self.values[y]

    def binary(self, x, value):
        function = self.random.choice([operator.add, operator.sub, operator.mul])
        y, other = (2, 2) if self.random.random() < 0.2 else self.partner(x)
        return function(y, x), function(other, value)

    def select(self, x, value):
        y, other = self.partner(x)
        return self.g.where((x < y) | ~(y <= 1), -x, y), torch.where((value < other) | (other > 1), -value, other)

    def reduce(self, x, value):
        dims = [dim for dim in range(x.rank) if self.random.random() < 0.3] or [x.rank - 1]
        if value.numel() and self.random.random() < 0.3:
            result, reduced = x.max(dims), value.amax(dims, keepdim=True)
        else:
            result, reduced = x.sum(dims), value.sum(dims, keepdim=True)
        return (x - result, value - reduced) if self.random.random() < 0.6 else (result, reduced)

    def reshape(self, x, value):
        cut = self.random.randint(0, x.rank)
        shapes = [y.shape for y in self.values if numel(y.shape) == numel(x.shape)]
        shape = self.random.choice([*shapes, (numel(x.shape[:cut]), numel(x.shape[cut:]))])
        return x.reshape(shape), value.reshape(self.concrete(shape))

    def permute(self, x, value):
        order = self.random.sample(range(x.rank), x.rank)
        return x.permute(order), value.permute(order)

    def expand(self, x, value):
        shape = [3 if size == 1 else size for size in x.shape]
        return x.expand(shape), value.expand(self.concrete(shape))

    def slice(self, x, value):
        dim = self.random.choice([*range(x.rank), x.rank - 1])
        if not isinstance(x.shape[dim], int):
            return x, value
        start, step = self.random.randrange(x.shape[dim]), self.random.choice([1, 1, 1, 2])
        stop = self.random.randint(start + 1, x.shape[dim])
        part = value[(slice(None),) * dim + (slice(start, stop, step),)]
        return x.narrow(dim, start, part.shape[dim], step), part

    def concat(self, x, value):
        dim = self.random.choice([*range(x.rank), x.rank - 1])
        y, other = self.partner(x)
        return self.g.concat([y.expand(x.shape), x], dim), torch.cat([other.expand_as(value), value], dim)

    def round(self, x, value):
        dtype = self.random.choice([torch.bfloat16, torch.bool])
        return x.to(dtype).to(torch.float32), value.to(dtype).float()

    def mask(self, x, value):
        seed = torch.tensor(self.random.getrandbits(63))
        mask = self.g.primitive(Prim.DROPOUT_MASK, [self.argument(seed, ())], torch.bool, x.shape, p=0.5)
        inputs = [torch.tensor([1, value.numel()]), seed]
        (kept,) = run_node(
            kernel_library(), "FusedRows", inputs, program="dropout_mask 0 1\nstore %0 1", constants=[0.5]
        )
        return x * mask.to(torch.float32), value * kept.view(value.shape)

    def unfused(self, x, value):
        if self.g.backend.holds_halves:  # A GPU has no stock operators.
            return self.g.torch_kernel(torch.ops.aten.relu.default, x, results=[(x.dtype, x.shape)])[0], value.relu()
        return self.g.op("Relu", x, shape=x.shape), value.relu()


def check_random_graph(seed, backend):
    sample = RandomGraph(seed, backend)
    for _ in range(40):
        sample.grow()
    g, chosen = sample.g, [x for x in sample.values if sample.random.random() < 0.2]
    chosen.append(list(sample.values)[-1])
    g.graph.outputs = [g.add(Prim.COPY, [x], [x.type], {})[0] for x in chosen]
    g.graph.prune()

    for each in backend.passes.lowered:
        each(g)
        g.graph.check()
    assert not [node for node in g.graph.nodes if node.op in POINTWISE | REDUCTIONS]
    results = Executor(schedule(g.graph, backend), Options()).run(sample.arguments, sample.bindings)
    torch.testing.assert_close([y.cpu() for y in results], [sample.values[x] for x in chosen], rtol=0, atol=0)
