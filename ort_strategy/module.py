"""`ORTModule`, the wrapper that makes one module run on ONNX Runtime."""

import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

import torch
from torch import nn

from ort_strategy.compiler.registrations import Registrations
from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics.statistics import statistics_of
from ort_strategy.dynamo.calls import Capture
from ort_strategy.errors import ORTWarning
from ort_strategy.options import Options, as_options
from ort_strategy.torch_compat.dynamo import untraced
from ort_strategy.torch_compat.modules import own_hook_tables

# Hooks on the wrapper's calls are its own. All other state of an nn.Module is the wrapped module's.
_CALL_STATE = frozenset(name for name in vars(nn.Module()) if "forward" in name or "backward" in name)
# Accelerate keeps the forward that it wraps in `_original_forward`.
_OWN = _CALL_STATE | {
    "_original_forward",
    "module",
    "forward",
    "_ort_settings",
    "_ort_capture",
    "_ort_forward",
    "_compiled_call_impl",
}

# The methods of nn.Module that a model may override, or whose result depends on which module `self` is.
_DELEGATED = (
    *("train", "eval", "requires_grad_", "zero_grad", "apply", "_apply", "share_memory", "extra_repr"),
    *("to", "to_empty", "type", "cpu", "cuda", "xpu", "float", "double", "half", "bfloat16"),
    *("state_dict", "load_state_dict", "_load_from_state_dict", "get_extra_state", "set_extra_state"),
    *("register_state_dict_pre_hook", "register_state_dict_post_hook", "register_load_state_dict_pre_hook"),
    *("parameters", "named_parameters", "buffers", "named_buffers"),
    *("children", "named_children", "modules", "named_modules"),
    *("add_module", "register_module", "register_parameter", "register_buffer"),
    *("get_submodule", "set_submodule", "get_parameter", "get_buffer"),
)

_CAPTURED_FORWARDS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class ORTModule(nn.Module):
    """Runs the forward and backward passes of `module` on ONNX Runtime.

    The wrapper has the module's signature, attributes, methods and `state_dict` keys. `.module` is the original,
    which shares the weights and stays plain torch when it is called directly.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        options: Options | Mapping[str, Any] | DebugOptions | None = None,
        *,
        debug_options: DebugOptions | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ORTModule wraps a torch.nn.Module, not a {type(module).__name__}.")
        if isinstance(options, DebugOptions):  # onnxruntime-training took these as its second argument.
            if debug_options is not None:
                raise TypeError("ORTModule was given DebugOptions twice.")
            options, debug_options = None, options
        if not isinstance(debug_options, DebugOptions | None):
            raise TypeError(f"debug_options must be a DebugOptions, not a {type(debug_options).__name__}.")
        debug = debug_options or DebugOptions()
        if isinstance(module, ORTModule):
            module = module.module
        with warnings_as_set_by(debug):
            options = as_options(options)
            _warn_of_collision(module)
        if debug.save_onnx and options.save_onnx is None:
            options = dataclasses.replace(options, save_onnx=Path.cwd())
        call_state = {name: value for name, value in vars(nn.Module()).items() if name in _CALL_STATE}
        self.__setstate__({**call_state, "module": module, "_ort_settings": (options, debug)})

    def __getstate__(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in (*_CALL_STATE, "module", "_ort_settings")}
        return {**state, "registrations": Registrations()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("registrations", None)
        options, debug = state["_ort_settings"]
        capture = Capture.of(state["module"], options, statistics_of(self), debug)
        forward = _with_signature_of(state["module"], capture.through_own_call())
        vars(self).update(state, _ort_capture=capture, _ort_forward=forward, forward=forward)

    @property
    def __class__(self) -> type:
        """Libraries decide by a model's class how to train and save it. `type()` still tells the truth."""
        return type(self.module)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self.module.__class__ = kind

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return object.__new__, (type(self),), self.__getstate__()

    @untraced
    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self._only_passes_on():
            return self.forward(*args, **kwargs)
        return nn.Module._call_impl(self, *args, **kwargs)

    @untraced
    def _only_passes_on(self) -> bool:
        """Hooks for all modules then fire for the module inside, and must not fire twice."""
        is_same_call = self.forward is self._ort_forward or inspect.unwrap(self.forward) is self._ort_forward
        return is_same_call and not any(own_hook_tables(self))

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self.module, name)
        if not torch.compiler.is_dynamo_compiling() and inspect.ismethod(value) and value.__self__ is self.module:
            return self._ort_capture.around(value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module":
            raise AttributeError("The module of an ORTModule cannot be replaced. Wrap the new one instead.")
        if name == "forward":
            value = _captured_forward(self, value)
        if name in _OWN or name.startswith("__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _OWN:
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.module), "module"})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module!r})"

    def __bool__(self) -> bool:
        return bool(self.module)

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value  # type: ignore[operator]

    def __delitem__(self, key: Any) -> None:
        del self.module[key]  # type: ignore[operator]


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def method(self: ORTModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return method


for _name in _DELEGATED:
    setattr(ORTModule, _name, _delegate(_name))


def _with_signature_of(module: nn.Module, capture: Capture) -> Callable[..., Any]:
    @untraced
    def forward(*args: Any, **kwargs: Any) -> Any:
        return capture(*args, **kwargs)

    # Not functools.wraps: callers that unwrap `forward` would reach the plain module.
    forward.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
    forward.__doc__ = module.forward.__doc__
    _CAPTURED_FORWARDS.add(forward)
    return forward


def _captured_forward(wrapper: ORTModule, forward: Callable[..., Any]) -> Callable[..., Any]:
    """A trainer may set a `forward` of its own, which calls the model's parts, or put autocast around ours."""

    def is_ours(function: Any) -> bool:
        return (
            isinstance(function := getattr(function, "__func__", function), FunctionType)
            and function in _CAPTURED_FORWARDS
        )

    if is_ours(inspect.unwrap(forward, stop=is_ours)):
        return forward
    is_bound = isinstance(forward, MethodType) and forward.__self__ is wrapper
    function = forward.__func__ if is_bound else forward  # type: ignore[attr-defined]
    target = MethodType(function, wrapper.module) if is_bound else function
    capture = Capture(target, wrapper._ort_capture.tracer)

    @functools.wraps(function)
    @untraced
    def captured(*args: Any, **kwargs: Any) -> Any:
        return capture(*args[is_bound:], **kwargs)

    _CAPTURED_FORWARDS.add(captured)
    return MethodType(captured, wrapper) if is_bound else captured


def _warn_of_collision(module: nn.Module) -> None:
    if hasattr(module, "module"):
        warnings.warn(
            f"{type(module).__name__}'s attribute 'module' collides with ORTModule's own. Use `.module.module`.",
            ORTWarning,
            stacklevel=3,
        )
