"""The wrapper that `torch.compile` returns for a module."""

import functools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import nn
from torch._dynamo import eval_frame
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.modules.module import register_module_module_registration_hook

from ort_strategy.torch_compat.dynamo import untraced_with_callees

Forward = Callable[..., Any]


def on_compiled_modules(choose: Callable[[nn.Module, Any], Forward | None]) -> None:
    """From now on, ask `choose` for each new wrapper's `forward`. It gets the wrapper and Dynamo's context."""

    @untraced_with_callees  # A module may be made while Dynamo's frame hook is on.
    def on_child(parent: nn.Module, name: str, child: nn.Module) -> None:
        # The constructor registers the module, and then calls this method to set `forward`.
        if name == "_orig_mod" and isinstance(parent, OptimizedModule) and "forward" not in vars(parent):
            vars(parent)["_initialize"] = functools.partial(initialise, parent)

    @untraced_with_callees
    def initialise(wrapper: OptimizedModule) -> None:
        del vars(wrapper)["_initialize"]
        wrapper._initialize()
        if forward := choose(wrapper, wrapper.dynamo_ctx):
            wrapper.forward = functools.wraps(wrapper.forward)(forward)

    register_module_module_registration_hook(on_child)


class _Transparent(OptimizedModule):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._orig_mod.__class__

    def __reduce__(self) -> Any:
        return OptimizedModule, (self._orig_mod, self.dynamo_ctx)


def give_models_class(wrapper: nn.Module) -> None:
    """Libraries decide by a model's class how to train it, such as whether its labels are shifted."""
    wrapper.__class__ = _Transparent


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule)


def module_compiled_in_place(callers: Iterable[FrameType]) -> tuple[nn.Module, Any, list[FrameType]] | None:
    """If the innermost compiled call comes from `module.compile()`: the module, the context and the inner frames."""
    inner: list[FrameType] = []
    for frame in callers:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            is_in_place = frame.f_back and frame.f_back.f_code is nn.Module._wrapped_call_impl.__code__
            return (
                (frame.f_back.f_locals["self"], frame.f_locals["self"], inner) if frame.f_back and is_in_place else None
            )
        inner.append(frame)
    return None


def backend_of(context: Any) -> tuple[Any, dict[str, Any]]:
    """The backend and its keywords. None under `fullgraph=True`, which asks for Dynamo's own errors."""
    if getattr(context, "fullgraph", True):
        return None, {}
    wrapper = context.callback
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return getattr(wrapper, "compiler_fn", None), getattr(wrapper, "kwargs", {})
