"""Has `torch.compile(module, backend="ort")` capture as `ORTModule` does. Accelerate and transformers come this way.

A backend gets only the graphs that Dynamo's default settings leave over: none at all for a model whose layers are
checkpointed, or whose loop has a graph break. So the wrapper that `torch.compile` returns is given a `forward` of ours.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.diagnostics.statistics import note_part_of, statistics_of
from ort_strategy.dynamo import compile_backend
from ort_strategy.dynamo.calls import Capture, Tracer
from ort_strategy.dynamo.causes import FIRST_CALL
from ort_strategy.dynamo.user_frames import UserFrame
from ort_strategy.integrations.accelerate import capture_prepared, is_being_prepared
from ort_strategy.options import Options, as_options
from ort_strategy.source_files import is_library
from ort_strategy.torch_compat.compiled import (
    Forward,
    backend_of,
    give_models_class,
    is_wrapper,
    module_compiled_in_place,
    on_compiled_modules,
)
from ort_strategy.torch_compat.dynamo import untraced, untraced_with_callees
from ort_strategy.torch_compat.stacks import stack

_TRACERS_OF_BLOCKS = WeakIdKeyDictionary()


@functools.cache
def load_backend() -> Callable[..., Any]:
    """Nothing of torch's changes until someone asks for the backend."""
    on_compiled_modules(_forward_for)
    return ort


def ort(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Options | Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one Dynamo graph for ONNX Runtime. `mode` tunes Inductor, and means nothing here."""
    _take_over_unless_whole(options)
    return compile_backend.ort(gm, example_inputs, options=options)


def _take_over_unless_whole(options: Any) -> None:
    """`module.compile()`, which DeepSpeed uses, makes no wrapper, and shows only once Dynamo is at work.

    So it is left to Dynamo for as long as one graph serves. Otherwise it is captured from its next call on.
    """
    if (found := module_compiled_in_place(stack())) is None:
        return
    (module, context, inner_frames), frame = found, UserFrame.current()
    is_outermost = frame.owner in (module, None) and all(is_library(x.f_code.co_filename) for x in inner_frames)
    is_whole = is_outermost and frame.graph_break is None and frame.cause is FIRST_CALL
    if not is_whole and backend_of(context)[0] is ort and not isinstance(module._compiled_call_impl, Capture):
        module._compiled_call_impl = Capture.of(module, as_options(options), statistics_of(module))


def _forward_for(wrapper: nn.Module, context: Any) -> Forward | None:
    compiler, keywords = backend_of(context)
    if compiler is not ort:
        return None
    options = keywords.get("options")
    captured = []
    if is_being_prepared():
        captured.append(capture_prepared(wrapper._orig_mod, as_options(options)))
        give_models_class(wrapper)

    @untraced
    def forward(*args: Any, **kwargs: Any) -> Any:
        # Only a call shows whether the module is a whole model, or a block of one.
        if not captured:
            captured.append(_capture(wrapper, as_options(options)))
        return captured[0](*args, **kwargs)

    return forward


@untraced_with_callees
def _capture(wrapper: nn.Module, options: Options) -> Forward:
    outer: Any = wrapper._orig_mod
    if getattr(outer, "_is_accelerate_prepared", False):
        return capture_prepared(outer, options)
    module = outer.module if isinstance(outer, DistributedDataParallel) else outer
    shared = _tracer_of_blocks(wrapper, options)
    capture = Capture(module, shared) if shared else Capture.of(module, options, statistics_of(module))
    return capture.through_own_call() if module is outer else capture.around(outer.__call__)


def _tracer_of_blocks(wrapper: nn.Module, options: Options) -> Tracer | None:
    """If the parts of a model are compiled one by one, they have one tracer, so that like blocks share their graphs."""
    callers = [frame.f_locals["self"] for frame in stack() if frame.f_code is nn.Module._call_impl.__code__]
    for model in reversed(callers):
        wrappers = [part for part in model.modules() if is_wrapper(part)]
        if len(wrappers) > 1 and wrapper in wrappers and not isinstance(model, DistributedDataParallel):
            tracers = _TRACERS_OF_BLOCKS.setdefault(model, {})
            if options not in tracers:
                # The model may be a shallow copy of the user's, so a report could not find statistics on it.
                tracers[options] = Tracer(model, options, statistics_of(wrapper._orig_mod))
            note_part_of(wrapper, tracers[options].statistics)
            return tracers[options]
    return None
