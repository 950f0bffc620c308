"""Spares Dynamo the work that changes nothing in a graph. All of it is undone when the conversion ends."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from ort_strategy.torch_compat.names import Patch, around, optional
from ort_strategy.torch_compat.patches import deep_graphs, fake_tensors, result_types, size_arithmetic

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
def _no_import_of_local_map() -> Patch:
    """Dynamo imports DTensor's experiments, to ask whether an object is one of their functions."""
    from torch._dynamo.variables.higher_order_ops import LocalMapWrappedHigherOrderVariable

    def is_local_map(original: Callable[..., bool], value: Any) -> bool:
        return "torch.distributed.tensor.experimental._func_map" in sys.modules and original(value)

    return around(LocalMapWrappedHigherOrderVariable, "should_wrap_in_hop", is_local_map)


@optional
def _no_import_of_backends() -> Patch:
    """Dynamo loads its back ends and reads all entry points, for a check that only concerns `torch.func`."""
    from torch._C._functorch import peek_interpreter_stack
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return around(
        InstructionTranslator, "_throw_if_in_functorch", lambda check, tx: peek_interpreter_stack() and check(tx)
    )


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


_SPEEDUPS = (
    _no_function_names,
    _no_guard_profile,
    _no_guard_text,
    _no_import_of_backends,
    _no_import_of_local_map,
    _remembered_source_lines,
    deep_graphs.fixed_sizes_without_symbols,
    deep_graphs.no_code_for_assertions,
    deep_graphs.no_names_for_export,
    deep_graphs.no_size_guards_sought_for_weights,
    deep_graphs.no_stacks_for_inputs,
    deep_graphs.sources_compiled_once,
    fake_tensors.cache_entries_tried_once,
    fake_tensors.detached_directly,
    fake_tensors.no_second_description,
    result_types.contiguous_views_at_once,
    result_types.results_without_decomposing,
    size_arithmetic.products_compared_by_bounds,
    size_arithmetic.remembered_arithmetic,
)
