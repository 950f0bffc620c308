"""AOTAutograd. Its tracer brings much of Inductor with it, so a warm start leaves it unimported."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx
from torch._dispatch.python import suspend_functionalization
from torch._subclasses.functional_tensor import disable_functional_mode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

_DYNAMOS_NOTES = ("_param_name_to_source", "_dynamo_source")


def prepare_module(module: fx.GraphModule, inputs: Sequence[Any], decompositions: dict[Any, Any]) -> tuple[Any, ...]:
    """The function to trace, its fake inputs, and the settings to trace it with."""
    from torch._functorch.aot_autograd import prepare_aot_module_simplified

    flags: dict[str, Any] = {"keep_inference_input_mutations": False, "ignore_shape_env": False, "flatten": False}
    if "boxed_forward_device_index" in inspect.signature(prepare_aot_module_simplified).parameters:
        flags["boxed_forward_device_index"] = None  # Before 2.12. It is for Inductor's CUDA graphs.
    return prepare_aot_module_simplified(module, inputs, None, decompositions, **flags)


def analyse(stack: contextlib.ExitStack, function: Any, *prepared: Any) -> Any:
    """Runs `function` once, to find what it changes and which of its results are views."""
    from torch._functorch.aot_autograd import create_aot_state

    return create_aot_state(stack, function, *prepared)


def capture_joint(state: Any, function: Any) -> Any:
    """`state` is what `analyse` gave."""
    from torch._functorch._aot_autograd.graph_compile import aot_stage1_graph_capture

    return aot_stage1_graph_capture(state, function)


def module_like(module: fx.GraphModule, attributes: dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """A module of `graph`, which has the same inputs as Dynamo's `module`, with what Dynamo has noted of them."""
    like = _LazyGraphModule(attributes, graph)  # It is only interpreted.
    like.meta.update(module.meta)
    pairs = zip(module.graph.find_nodes(op="placeholder"), graph.find_nodes(op="placeholder"), strict=True)
    for old, new in [(module, like), *pairs]:
        vars(new).update({name: note for name, note in vars(old).items() if name in _DYNAMOS_NOTES})
    return like


@contextlib.contextmanager
def apart_from_trace() -> Iterator[None]:
    """In the middle of a trace: operators give plain fake tensors, and leave no node."""
    with suspend_functionalization(), disable_functional_mode(), disable_proxy_modes_tracing():
        yield
