"""What torch knows about its operators."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._library import simple_registry
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, resolve_key

F = TypeVar("F", bound=Callable[..., Any])

aten = torch.ops.aten

_AUTOGRAD_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
_CHECKING = re.compile(
    r"(_assert_async|(binary_)?cross_entropy|embedding|gather|index(_[a-z]+)?|nll_loss\w*_forward|scatter\w*|take"
    r"|floor_divide|fmod|remainder)\."
)


def register_fake(op: OpOverload, library: torch.library.Library) -> Callable[[F], F]:
    """torch's own finds its caller by resolving the path of every loaded module, which takes a tenth of a second."""

    def register(function: F) -> F:
        source = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        simple_registry.singleton.find(op.name()).fake_impl.register(function, source, lib=library)
        return function

    return register


def is_view(op: Any) -> bool:
    """Whether the results share the first argument's memory."""
    return isinstance(op, OpOverload) and (op.is_view or op is aten._unsafe_view.default)


def is_composite(op: OpOverload) -> bool:
    """Whether tracing takes the operator apart before autograd, so that no graph ever shows it."""
    return _is_dispatched(op) and op._can_decompose()


def _is_dispatched(op: OpOverload) -> bool:
    """A packet also lists TorchScript's overloads for plain numbers, such as `tanh.int`, which have no kernels."""
    return torch._C._dispatch_has_kernel(op.name())


def has_tag(op: Any, tag: torch.Tag) -> bool:
    return isinstance(op, OpOverload) and tag in op.tags


def draws_random_numbers(op: Any, args: tuple[Any, ...]) -> bool:
    """Attention is tagged as random even where its dropout is off."""
    if not has_tag(op, torch.Tag.nondeterministic_seeded):
        return False
    return not any(formal.name == "dropout_p" and x == 0 for formal, x in zip(op._schema.arguments, args, strict=False))


def may_raise(op: Any) -> bool:
    """Whether it fails for some values, such as an index that is out of range."""
    return (
        isinstance(op, OpOverload) and op.namespace in ("aten", "ort_strategy") and bool(_CHECKING.match(op.__name__))
    )


def with_defaults(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The one way to write a call: every argument given, and by keyword only where the schema demands it."""
    if not isinstance(op, OpOverload):
        return args, dict(kwargs)
    positional, keywords = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        if argument.kwarg_only:
            if argument.name in kwargs or argument.default_value is not None:
                keywords[argument.name] = kwargs.get(argument.name, argument.default_value)
        else:
            positional.append(kwargs.get(argument.name, argument.default_value))
    return tuple(positional), keywords


def autocast_dtypes(op: CustomOpDef) -> Any:
    """What `register_autocast` has set."""
    if hasattr(op, "_autocast_dtype"):  # 2.13 and later.
        return op._autocast_dtype
    return [vars(op)[f"_autocast_{device}_dtype"] for device in ("cpu", "cuda")]


@functools.cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's rules for writing its operators in the Core ATen set."""
    rules = dict(_core_aten_decompositions_post_autograd())
    # This rule returns other values than the operator's own backward expects.
    del rules[aten._scaled_dot_product_flash_attention_for_cpu.default]
    # And this one draws other numbers than eager does.
    del rules[aten.bernoulli.default]
    return rules


@contextlib.contextmanager
def overriding(overrides: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """While tracing, send operators to other functions after autocast and before autograd.

    Each function takes the original operator, and then the arguments. Only the Python dispatcher sees these
    kernels, so eager calls in other threads do not.
    """
    overrides = {op: override for op, override in overrides.items() if _is_dispatched(op)}
    saved = {op: dict(op.py_kernels) for op in overrides}
    try:
        for op, override in overrides.items():
            # Inference mode skips autograd's keys, but still decomposes a composite operator.
            composite = [DispatchKey.CompositeImplicitAutograd] if is_composite(op) else []
            op.py_kernels.update({key: _kernel(op, key, override) for key in [*_AUTOGRAD_KEYS, *composite]})
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


def _kernel(op: OpOverload, key: DispatchKey, override: Callable[..., Any]) -> Callable[..., Any]:
    resolved = resolve_key(op, key) if key in _AUTOGRAD_KEYS else key
    original = op.py_kernels.get(resolved) or functools.partial(op._op_dk, resolved)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_defaults(op, args, kwargs)
        return override(original, *args, **kwargs)

    return kernel
