"""A seeded generator of small modules that mix tensor code with Python's state, and of what happens between steps."""

import collections
import functools
import random
import types

import numpy
import torch
import torch.nn.functional as F
from eager_kit import error_of
from torch import nn
from torch.utils.checkpoint import checkpoint

LINES = """
h = self.layers[{i}](h).tanh()
h = self.norm(h)
h = self.dropout(h)
h = h * self.scale
h = h + self.count % 3; self.count += 1
h = h * (2 if self.training else 0.5)
self.history.append(h.detach().mean()); h = h + self.history[0]
self.history = self.history[-1:] + [h.detach().sum()]
self.recent.append(h.detach().mean()); h = h - sum(self.recent)
self.recent.rotate(1)
self.table["{i}"] = self.table.get("{i}", 0) + 1; h = h / self.table["{i}"]
h = h + self.table.pop("{i}", 0.5)
h = h + self.table.setdefault("base", 1) * len(self.table)
self.tally["{i}"] += 1; h = h * self.tally["{i}"] ** -1
self.seen.add({i}); h = h + len(self.seen)
batch["out{i}"] = h.detach(); h = h + len(batch)
batch["x"].mul_(0.5)
self.state.last = h.detach().mean(); h = h + self.state.gain
self.state.gain = -self.state.gain
self.average.mul_(0.9).add_(h.detach().mean(0)); h = h - self.average
self.average = self.average * 0.5 + h.detach().mean(0)
self.layers[{i}].bias.data.mul_(0.5)
h = h * random.uniform(0.5, 1.5)
h = h + self.generator.randint(0, 3)
h = h + float(numpy.random.rand())
h = h + torch.randn_like(h)
torch.rand(3)
h = h + self.cached({i})
h = -h if h[0, 0] > 0.1 else h
h = h / (1 + h.abs().max().item())
h = checkpoint(self.layers[{i}], h, use_reentrant=False)
h = h + F.gelu(h).detach()
h = h * 1; h[:, {i}] = 0
with torch.no_grad(): extra = self.layers[{i}](h) | h = h + extra
for n, layer in enumerate(self.layers[:2]): h = layer(h) * (n + 1)
try: h = h + h[batch["index"]].sum(0) | except IndexError: h = h * 3
h = h * getattr(self, "late", 1)
self.dropout.train(not self.dropout.training)
h = self.activation(h)
type(self).shared += 1; h = h + type(self).shared % 2
""".strip().splitlines()

EVENTS = """
model.train(not model.training)
model.scale = model.scale + 1
model.late = 3
model.state.gain = 2.5
model.history.clear(); model.history.append(torch.ones(()))
model.table.clear()
model.seen.discard({i})
model.dropout.p = 0.1 * {i}
model.activation = torch.sin
model.layers[{i}].requires_grad_(not model.layers[{i}].weight.requires_grad)
model.layers[{i}] = nn.Linear(5, 5)
model.layers[{i}].weight.data = torch.randn(5, 5)
model.layers[{i}].forward = lambda h: h.cos()
model.norm.momentum = 0.5
model.norm.reset_running_stats()
hooks.append(model.layers[{i}].register_forward_hook(lambda module, inputs, y: y * 0.5))
hooks.append(model.layers[{i}].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1))
hooks.append(model.layers[{i}].register_forward_hook(lambda module, inputs, y: log.append(y.detach().sum())))
hooks.append(model.layers[{i}].register_full_backward_hook(lambda module, _, dy: log.append(dy[0].sum())))
hooks.append(model.last.weight.register_hook(lambda gradient: gradient.clamp(-1, 1)))
hooks and hooks.pop().remove()
pass
""".strip().splitlines()


def _pick(lines, generator):
    return generator.choice(lines).format(i=generator.randrange(3)).replace(" | ", "\n")


def program(seed):
    """The source of a `forward`, the function that builds its module, and the script that uses it."""
    generator = random.Random(seed)
    body = "\n".join(
        ['h = self.first(batch["x"] * 1)', *(_pick(LINES, generator) for _ in range(4)), "return self.last(h)"]
    )
    source = "def forward(self, batch):\n    " + body.replace("\n", "\n    ")
    modes = [torch.enable_grad] * 4 + [torch.no_grad, torch.inference_mode]
    plan = [(_pick(EVENTS, generator), generator.choice(modes), generator.choice([2, 3, 4])) for _ in range(5)]

    def build():
        names = {"random": random, "numpy": numpy, "torch": torch, "F": F, "checkpoint": checkpoint}
        exec(compile(source, f"<module {seed}>", "exec"), names)
        model = type("Random", (nn.Module,), {"forward": names["forward"], "shared": 0})()
        model.first, model.last, *layers = (nn.Linear(5, 5) for _ in range(5))
        model.layers, model.norm, model.dropout = nn.ModuleList(layers), nn.BatchNorm1d(5), nn.Dropout(0.3)
        model.register_buffer("average", torch.zeros(5))
        model.scale, model.count, model.history, model.table, model.seen = 1.5, 0, [], {}, set()
        model.recent, model.tally = collections.deque(maxlen=2), collections.defaultdict(int)
        model.state, model.generator, model.activation = types.SimpleNamespace(gain=1), random.Random(0), F.relu
        model.cached = functools.cache(lambda key: torch.randn(5))
        return model

    def script(model):
        log = []
        names = {"model": model, "hooks": [], "log": log, "torch": torch, "nn": nn}

        def step(size):
            batch = {"x": torch.randn(size, 5), "index": torch.tensor([0, 2])}
            log.append(result := model(batch))
            log.append(batch)
            if result.requires_grad:
                result.sin().sum().backward()

        for event, mode, size in plan:
            with mode():
                log.append(error_of(step, size))
            exec(event, names)
        state = model.count, model.history, list(model.recent), model.table, dict(model.tally), sorted(model.seen)
        return log, state, vars(model.state), model.generator.random()

    return "\n".join([source, *map(str, plan)]), build, script
