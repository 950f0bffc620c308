"""Spares Dynamo the work that changes nothing in a graph. All of it is undone when the conversion ends."""

import contextlib
import math
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ort_strategy.torch_compat.names import Patch, around, optional
from ort_strategy.torch_compat.private import suggest_memory_format
from ort_strategy.torch_compat.shapes import expression_of, replacements_version

_ARITHMETIC = ("add", "sub", "mul", "mod", "int_floordiv", "sym_max", "sym_min")
_LOGIC = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")

_active = threading.Lock()


@contextlib.contextmanager
def quick_tracing() -> Iterator[None]:
    """May be nested. The caller holds Dynamo's compile lock."""
    with contextlib.ExitStack() as stack:
        if _active.acquire(blocking=False):
            stack.callback(_active.release)
            for speedup in _SPEEDUPS:
                stack.enter_context(speedup())
        yield


@optional
def _no_function_names() -> Patch:
    """Dynamo tokenises each source file that it enters, to name a function in a debug message."""
    return patch("torch._dynamo.symbolic_convert.get_funcname", lambda file, line: None)


@optional
def _no_guard_profile() -> Patch:
    """Dynamo times the guards for a log, after flushing the CPU's caches with 32 MB of fresh memory."""
    return patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0)


@optional
def _no_guard_text() -> Patch:
    """Dynamo writes out the whole tree of guards for a log, even if nobody keeps that."""
    from torch._dynamo.guards import GuardManagerWrapper
    from torch._logging._internal import log_state

    is_logged = log_state.is_artifact_enabled("guards") or os.environ.get("TORCH_TRACE")
    return contextlib.nullcontext() if is_logged else patch.object(GuardManagerWrapper, "__str__", lambda _: "")


@optional
def _remembered_source_lines() -> Patch:
    """Each guard quotes the line that it came from, and shortens the name of its file. Few of them differ."""
    from torch._dynamo.guards import format_frame

    texts: dict[Any, str] = {}

    def recall(frame: traceback.FrameSummary, **style: Any) -> str:
        key = frame.filename, frame.lineno, frame.name, *style.items()
        return texts.get(key) or texts.setdefault(key, format_frame(frame, **style))

    return patch("torch._dynamo.guards.format_frame", recall)


@optional
def sizes_read_directly() -> Patch:
    """On every call, Dynamo switches itself off to read each size, in case that should run a `__torch_function__`."""
    from torch._dynamo.bytecode_transformation import create_call_function
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.source import AttrSource, TensorPropertySource
    from torch._dynamo.variables import TensorVariable

    cautiously = TensorPropertySource.reconstruct

    def reconstruct(source: TensorPropertySource, codegen: PyCodegen) -> None:
        output = codegen.tx.output
        is_plain = type(output.input_source_to_var.get(source.base)) is TensorVariable
        if source.idx is None or output.torch_function_mode_stack or not is_plain:
            return cautiously(source, codegen)
        codegen.add_push_null(lambda: codegen(AttrSource(source.base, source.prop.method_name())))
        codegen.extend_output([codegen.create_load_const(source.idx), *create_call_function(1, False)])

    return patch.object(TensorPropertySource, "reconstruct", reconstruct)


@optional
def _remembered_arithmetic() -> Patch:
    """Every traced tensor works out its strides, size and contiguity from the same few symbols.

    So each answer is kept. An answer adds no guard: only branching on one does.
    """
    from torch._C import _get_dispatch_mode, _TorchDispatchModeKey
    from torch.fx.experimental.sym_node import SymNode

    thread, proxy = threading.get_ident(), _TorchDispatchModeKey.PROXY

    def key_of_pair(a: SymNode, b: SymNode) -> Any:
        """Floats and sizes that depend on data are left to torch. A result belongs to the tracer that recorded it."""
        if type(a._hint) in (int, bool) and type(b._hint) in (int, bool):
            return a._expr, a.constant, b._expr, b.constant, _get_dispatch_mode(proxy)
        return None

    def remembered(method: Callable[..., Any], key_of: Callable[..., Any]) -> Callable[..., Any]:
        answers: dict[Any, Any] = {}

        def recall(node: SymNode, *operands: Any) -> Any:
            shapes = node.shape_env
            if shapes is None or threading.get_ident() != thread or (key := key_of(node, *operands)) is None:
                return method(node, *operands)
            if (version := replacements_version(shapes)) is None:
                return method(node, *operands)
            key = key, shapes, version
            try:
                return answers[key]
            except KeyError:
                return answers.setdefault(key, method(node, *operands))

        return recall

    keys: dict[str, Callable[..., Any]] = dict.fromkeys(_ARITHMETIC + _LOGIC, key_of_pair)
    keys |= {"maybe_as_int": lambda node: node._expr, "wrap_int": lambda node, number: (type(number), number)}
    methods: dict[str, Any] = {name: remembered(getattr(SymNode, name), key) for name, key in keys.items()}
    return patch.multiple(SymNode, **methods)


@optional
def _contiguous_views_at_once() -> Patch:
    """A fake tensor is reshaped one dimension at a time, and SymPy has to prove that each of them divides."""
    from torch import _refs
    from torch._prims_common import is_contiguous_or_false, make_contiguous_strides_for
    from torch._subclasses import FakeTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    def is_plain(x: Any, shape: Any) -> bool:
        """Where the two counts are written differently, torch's way finds out what the symbols must be."""
        has_same_count = math.prod(map(expression_of, shape)) == math.prod(map(expression_of, x.shape))
        return has_same_count and is_contiguous_or_false(x) and expression_of(x.stride(-1)) == 1

    def reshape(original: Callable[..., Any], x: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is FakeTensor and get_proxy_mode() is None and is_plain(x, shape):
            return x.as_strided(shape, make_contiguous_strides_for(shape))
        return original(x, shape, *args, **kwargs)

    return around(_refs, "_reshape_view_helper_core_alg", reshape)


@optional
def _group_norms_at_once() -> Patch:
    """torch finds the types of their results by running decompositions of some fifty operators."""
    from torch._subclasses.fake_impls import get_fast_op_impls

    def image_like(x: Tensor) -> Tensor:
        return torch.empty_like(x, memory_format=suggest_memory_format(x))

    def forward(mode: Any, x: Tensor, weight: Any, bias: Any, batch: Any, channels: Any, *rest: Any) -> Any:
        _, groups, _ = rest
        parameters = [each for each in (weight, bias) if each is not None]
        torch._check(channels % groups == 0, lambda: f"{groups} groups do not divide {channels} channels")
        for each in parameters:
            torch._check(each.numel() == channels, lambda: f"a group norm has other than {channels} weights")
        dtype = (parameters[0] if parameters else x).dtype
        with mode:
            return image_like(x), x.new_empty(batch, groups, dtype=dtype), x.new_empty(batch, groups, dtype=dtype)

    def backward(mode: Any, grad: Tensor, x: Tensor, mean: Tensor, *rest: Any) -> Any:
        *_, channels, _, _, wanted = rest
        with mode:
            gradients = image_like(x), mean.new_empty(channels), mean.new_empty(channels)
        return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))

    aten = torch.ops.aten
    rules = {aten.native_group_norm.default: forward, aten.native_group_norm_backward.default: backward}
    return patch.dict(get_fast_op_impls(), rules)


_SPEEDUPS = (
    _contiguous_views_at_once,
    _group_norms_at_once,
    _no_function_names,
    _no_guard_profile,
    _no_guard_text,
    _remembered_arithmetic,
    _remembered_source_lines,
)
