"""The wrapper that `torch.compile` returns for a module."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.modules.module import register_module_module_registration_hook

from ort_strategy.torch_compat.private import FrameAction, FrameExecStrategy, set_code_exec_strategy, skip_code


def on_compiled_modules(listener: Callable[[nn.Module, Any], None]) -> None:
    """From now on, call `listener` with each wrapper as it is made, and with the context that it will compile in."""

    def on_child(parent: nn.Module, name: str, child: nn.Module) -> None:
        if name == "_orig_mod" and isinstance(parent, OptimizedModule):
            frame = sys._getframe()
            while frame.f_back and frame.f_code is not OptimizedModule.__init__.__code__:
                frame = frame.f_back
            listener(parent, frame.f_locals.get("dynamo_ctx"))

    # A module may be made while Dynamo's frame hook is on.
    set_code_exec_strategy(on_child.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    register_module_module_registration_hook(on_child)


def backend_of(context: Any) -> tuple[Any, dict[str, Any]]:
    """The backend and its keywords. None under `fullgraph=True`, which asks for Dynamo's own errors."""
    if getattr(context, "fullgraph", True):
        return None, {}
    wrapper = context.callback
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return getattr(wrapper, "compiler_fn", None), getattr(wrapper, "kwargs", {})


def has_own_forward(wrapper: nn.Module) -> bool:
    """False once something has been put around it, such as autocast. `functools.wraps` copies all but the code."""
    code = getattr(wrapper.forward, "__code__", None)
    return code is not None and code.co_filename == OptimizedModule.__init__.__code__.co_filename


# It is called while Dynamo's frame hook may be on.
skip_code(has_own_forward.__code__)
