"""The features of Python and of torch that a tracer has to get right, one small program each."""

import textwrap

import pytest
from eager_kit import Body, assert_as_eager, rows, under_strategy

from ort_strategy import ORTModule

pytestmark = pytest.mark.filterwarnings("ignore")

PRELUDE = """
import collections, contextlib, copy, dataclasses, enum, functools, itertools, math, operator, typing, warnings, weakref
import numpy, torch, torch.nn.functional as F
from torch import nn
Pair = collections.namedtuple("Pair", "left right")
class Colour(enum.IntEnum): RED = 1; BLUE = 2
@dataclasses.dataclass
class Box:
    value: torch.Tensor
    notes: list = dataclasses.field(default_factory=list)
    def __post_init__(self): self.notes.append("made")
class Slotted:
    __slots__ = ("a",)
class Doubling:
    def __get__(self, instance, owner): return instance.raw * 2
    def __set__(self, instance, value): instance.raw = value + 1
class Described:
    field = Doubling()
    def __getattr__(self, name): return len(name)
    def __len__(self): return 0
    def __radd__(self, other): return other * 3
class Defaulting(dict):
    def __missing__(self, key): self[key] = len(self); return self[key]
class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(x): return x.clone(), x.argmax()
    @staticmethod
    def setup_context(ctx, inputs, outputs): ctx.mark_non_differentiable(outputs[1])
    @staticmethod
    def backward(ctx, gradient, _): return gradient.clamp(-0.1, 0.1)
class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.sin else result
@contextlib.contextmanager
def noting(log):
    log.append("in")
    try: yield len(log)
    finally: log.append("out")
@functools.singledispatch
def measure(x): return 1
measure.register(list, len)
calls = 0
"""

# Each changes `h` between two layers, and may leave something in `log`.
PROGRAMS = {
    "closure": "n = 1\ndef bump():\n nonlocal n, h; n += 1; h = h * n\nbump(); bump(); log.append(n)",
    "late binding": "h = sum(f(h) for f in [lambda y: y * k for k in range(3)])",
    "escaping closure": "log.append(log.pop()(1) if log and callable(log[-1]) else 0); log.append((h.sum() * 1).add)",
    "global": "global calls; calls += 1; h = h * (calls % 2 + 1)",
    "mutable default": "def f(y, seen=[]):\n seen.append(1); return y * len(seen)\nh = f(f(h))",
    "keywords": "def f(a, /, b=2, *c, d, **e): return a * b + sum(c) + d + len(e)\nh = f(h, 3, h, d=h, a=1)",
    "recursion": "def f(y, n): return f(y.sin(), n - 1) + y if n else y\nh = f(h, 3)",
    "unpacking": "a, *b, c = h.unbind(1); h = torch.stack([c, *b[::-1], a], 1)",
    "walrus and else": "for i in range(3):\n if (n := i * 2) > 9: break\nelse: h = h * n",
    "while": "n = h.shape[1]\nwhile n > 1: h, n = h.tanh(), n // 2",
    "match": "match {'x': [h, 2]}:\n case {'x': [torch.Tensor() as y, int(n)]}: h = y * n",
    "generator": "def g(y):\n for i in range(3): y = y + (yield y)\nit = g(h); next(it); h = it.send(h) * it.send(h)",
    "closed": "def g():\n try: yield h * 2\n finally: log.append('closed')\nit = g(); h = next(it); it.close()",
    "yield from": "def a():\n yield h; return 3\ndef b():\n yield (yield from a()) * h\nh = sum(b())",
    "exception": "try: {}['k']\nexcept KeyError as e: log.append(e.args); h = h * 2\nelse: h = 0\nfinally: h = h + 1",
    "chained exception": "try:\n try: raise ValueError(1)\n except ValueError as e: raise TypeError from e\n"
    "except TypeError as e: h = h * len(e.__cause__.args)",
    "torch's exception": "try: h = h.view(7, -1, 11)\nexcept RuntimeError: h = -h",
    "context manager": "with noting(log) as n, contextlib.suppress(IndexError): h = h * (n > 0); [][0]",
    "exit stack": "with contextlib.ExitStack() as s:\n s.callback(log.append, 1); s.enter_context(torch.no_grad())\n"
    " y = h * 2\nh = h + y",
    "break inside a mode": "with torch.no_grad():\n y = h * 2; log.append(y.sum().item()); y = y + h\nh = h * y",
    "grad mode set": "torch.set_grad_enabled(False); y = h.sin(); torch.set_grad_enabled(True); h = h * y",
    "function mode": "with Halving(): h = torch.sin(h)",
    "default dtype": "torch.set_default_dtype(torch.float64); y = torch.ones(5) / 3\n"
    "torch.set_default_dtype(torch.float32); log.append(y)",
    "forked generator": "with torch.random.fork_rng():\n torch.manual_seed(3); y = torch.rand(5)\nh = h * y",
    "warning": "with warnings.catch_warnings(record=True) as w:\n warnings.simplefilter('always'); warnings.warn('x')\n"
    "log.append(len(w))",
    "named tuple": "p = Pair(h, 2)._replace(right=h * 3); h = p.left + p[1]; log.append(p._asdict())",
    "dataclass": "b = dataclasses.replace(Box(h), value=h * 2); h = b.value; log.append(b.notes)",
    "enum": "h = h * Colour['BLUE'] + {Colour.RED: 3}[Colour(1)]",
    "slots": "s = Slotted(); log.append(hasattr(s, 'a')); s.a = h * 2; h = s.a",
    "descriptor": "d = Described(); d.field = h; h = d.field + d.missing + (0 if d else 1) + (2 + d)",
    "classes": "class A:\n def f(self, y): return y * 2\nclass B(A):\n def f(self, y): return super().f(y) + 1\n"
    "h = B().f(h)",
    "dict subclass": "d = Defaulting(a=5); h = h * d['b'] + d['c']; log.append(dict(d))",
    "dict order": "d = {'b': 1, 'a': 2} | {'b': 3}; del d['b']; d['b'] = 4; h = h * d.popitem()[1]; log.append(d)",
    "equal keys": "log.append({1: 'int', 1.0: 'float', True: 'bool', h.shape[1]: 'size'})",
    "sets": "s = {1, 2} ^ frozenset([2, 3]); s -= {1}; h = h * sum(s) + len({h, h, h + 0})",
    "counter": "c = collections.Counter('aab'); c.update('b' * 3); h = h * c.most_common(1)[0][1]",
    "list slices": "l = [h, 1, 2, 3]; l[1:3] = [h * 2]; del l[-1]; l *= 2; l.reverse(); h = l[0] - l[-1]",
    "aliased lists": "a = b = [h]; a += [h * 2]; c = a + [0]; h = b[-1] * len(c); log.append(a is b)",
    "sorting": "h = h * sorted([(2, 'a'), (3, 'b'), (2, 'c')], key=operator.itemgetter(0), reverse=True)[1][0]",
    "itertools": "h = sum(itertools.islice(itertools.accumulate(itertools.cycle([h, h.cos()]), operator.mul), 3))",
    "lazy iterators": "m = map(lambda i: log.append(i) or h * i, range(3)); log.append('first'); h = next(m) + next(m)",
    "functools": "h = functools.reduce(functools.partial(torch.add, alpha=2), [h] * 3) * measure([1, 2])",
    "copies": "d = {'a': [h.detach()]}; e = copy.deepcopy(d); e['a'][0].zero_(); h = h + copy.copy(d)['a'][0]",
    "weak reference": "h = weakref.ref(self)().first(h)",
    "strings": "log.append(f'{h.shape[0]:03d} {h.dtype} {tuple(h.shape)}'.split() + ['%s' % h.ndim])",
    "integers": "n = h.shape[0]; log.append([-n // 2, -n % 4, n ** -1, round(n / 2), divmod(n, -2), n << 40, ~n])",
    "floats": "n = h.shape[0]; h = h * math.sqrt(n) + math.ceil(n / 3) + min(n, 2.5) + int(-n / 2)",
    "numpy": "h = h * torch.from_numpy(numpy.arange(5, dtype='float32') ** 2) + numpy.sqrt(2)",
    "tensor attribute": "h.note = 3; y = h; h = h * y.note; log.append(hasattr(h, 'note'))",
    "views in place": "h = h.clone(); v = h.t()[1:3]; v *= 2; h[0].add_(h[1]); h.diagonal().zero_()",
    "metadata in place": "h = h.clone(); h.unsqueeze_(0).transpose_(1, 2); log.append(h.stride()); h = h[0].t()",
    "out argument": "y = torch.empty(0); torch.add(h.detach(), 1, out=y); h = h * y",
    "masks": "h = h.clone(); h[h > 0] = 0.5; h = h + h[h < 0].sum()",
    "to python": "log.append((h > 0).tolist()); h = h * int(h.argmax()) + float(h.detach().max())",
    "type promotion": "log.append([(h.int() / 2).dtype, (h.bool() + 1).dtype, (h * torch.tensor(2.0).double()).dtype])",
    "leaves": "y = h.detach().requires_grad_(); log.append([y.is_leaf, (y * 2).requires_grad, h.grad_fn is None])",
    "inner gradient": "y = h.detach().requires_grad_(); h = h + torch.autograd.grad(y.sin().sum(), y)[0]",
    "tensor hook": "h = h * 1; h.register_hook(lambda gradient: gradient * 3)",
    "custom function": "h, position = Clipped.apply(h); log.append(position)",
    "vmap": "h = torch.vmap(torch.func.grad(lambda y: y.sin().sum()))(h) + torch.func.jvp(torch.cos, (h,), (h,))[1]",
    "functional call": "h = torch.func.functional_call(self.first, {'weight': self.second.weight * 2}, h)",
    "new module": "h = nn.Sequential(nn.Softmax(-1), self.first)(h) * nn.Linear(5, 5)(h)",
    "module tree": "h = h * sum(w.sum() for n, w in self.named_parameters() if 'bias' in n) + len(self.state_dict())",
    "module state": "self.register_buffer('b', h.detach() * 2); self.first.eval(); h = h + self.b; del self.b",
    "distribution": "d = torch.distributions.Normal(h, 1.0); h = d.rsample() + d.log_prob(h * 2)",
}
_BY_DEFAULT = ("closure", "exception", "views in place")


def build(program):
    names = {}
    body = f"h = self.first(x)\n{program}\nreturn self.second(h)"
    exec(compile(f"{PRELUDE}\ndef forward(self, x, log):\n{textwrap.indent(body, ' ')}", "<program>", "exec"), names)
    return Body(names["forward"])


def script(model):
    log, results = [], []
    for count in (3, 3, 4, 4, 3):
        results.append(model(rows(count), log))
        results[-1].sin().sum().backward()
    return results, [entry for entry in log if not callable(entry)]


@pytest.mark.parametrize("wrap", [ORTModule, under_strategy])
@pytest.mark.parametrize(
    "name", [name if name in _BY_DEFAULT else pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS]
)
def test_a_program_does_what_it_does_in_eager(name, wrap):
    assert assert_as_eager(lambda: build(PROGRAMS[name]), script, wrap).arithmetic.on_ort > 0
