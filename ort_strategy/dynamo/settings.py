"""Dynamo's settings while it converts one of our frames. Outside of that, they are the user's."""

import contextlib
import functools
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ort_strategy.backends import backend_for
from ort_strategy.dynamo.checkpointing_hooks import needless_hooks
from ort_strategy.ops.recurrence import RECURRENT_LAYERS
from ort_strategy.options import Options
from ort_strategy.torch_compat.dynamo import remembering_sizes_in
from ort_strategy.torch_compat.guards import GUARD_SETTINGS
from ort_strategy.torch_compat.operators import overriding
from ort_strategy.torch_compat.patches.conversion import dynamo_patched
from ort_strategy.torch_compat.private import dynamo_config, get_error_on_graph_break, pgo, set_error_on_graph_break
from ort_strategy.torch_compat.repeats import repeated_blocks_traced_once

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    # A counter on a module becomes an input of the graph when it first changes.
    "allow_unspec_int_on_nn_module": True,
    # These two would turn an AssertionError into a RuntimeError, and draw NumPy's random numbers from torch.
    "rewrite_assert_with_torch_assert": False,
    "use_numpy_random_stream": True,
    # Dynamo's limits are shared between models and between training and evaluation. `Region` has its own.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,  # Checked in C++, and no source is compiled for it.
    "skip_no_tensor_aliasing_guards_on_parameters": True,  # The default. A weight may have two guards.
    "run_gc_after_compile": False,  # It would age what `collections_postponed` is about to collect.
    # Weak references to parameters that outlive the export would make `module.to()` fail to swap them.
    "invalidate_compile_context_weakrefs": True,
    **GUARD_SETTINGS,
}


class SeenSizes(defaultdict[pgo.CodeId, pgo.CodeState]):
    """The sizes and numbers that Dynamo has seen, from which it learns which of them vary.

    Its own record is shared by all models, so a sweep over widths would teach it that widths vary.
    """

    def __init__(self) -> None:
        super().__init__(pgo.CodeState)


@contextlib.contextmanager
def dynamo_settings(
    seen_sizes: SeenSizes, root: nn.Module | None, whole_module: nn.Module | None, *, unbroken: bool
) -> Iterator[None]:
    """Apply our settings. The caller holds Dynamo's compile lock.

    Args:
        root: The model that the frame belongs to.
        whole_module: The module whose whole call the frame is, if it is one.
        unbroken: Whether a graph break ends the conversion.
    """
    ignored = {*dynamo_config.ignore_logging_functions, *_once_only_logging(), *needless_hooks(whole_module)}
    was_unbroken = get_error_on_graph_break()
    set_error_on_graph_break(unbroken)
    try:
        with (
            remembering_sizes_in(seen_sizes),
            dynamo_config.patch(
                _SETTINGS | {"ignore_logging_functions": ignored, "allow_rnn": not _has_cudnn_rnn(root)}
            ),
            overriding({op: functools.partial(_recurrent_layer, op) for op in RECURRENT_LAYERS}),
            dynamo_patched(),
            repeated_blocks_traced_once(root),
        ):
            yield
    finally:
        set_error_on_graph_break(was_unbroken)


def switches() -> dict[str, Any]:
    """Dynamo's settings as they are now, but for its folders and its logs. Some decide where a graph breaks."""
    return {
        name: {getattr(each, "__qualname__", str(each)) for each in value} if type(value) is set else value
        for name, value in dynamo_config.get_config_copy().items()
        if type(value) in (bool, int, set)
    }


def _recurrent_layer(op: Any, original: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """To learn the results' shapes, Dynamo would unroll the layer, which fixes the length and fails if it is packed."""
    backend = backend_for(x.device) if x.is_cpu else None
    if backend is None or op not in backend.substitutes:
        return original(x, *arguments)
    return backend.substitutes[op](Options(), backend, original, x, *arguments)  # No option changes a shape.


def _has_cudnn_rnn(root: nn.Module | None) -> bool:
    """Tracing unrolls a recurrent layer, which is many times slower than cuDNN. So there it stays in torch."""
    layers = () if root is None else (module for module in root.modules() if isinstance(module, nn.RNNBase))
    return any(weight.is_cuda for layer in layers for weight in layer.parameters())


def _once_only_logging() -> list[Callable[..., Any]]:
    """The methods that transformers adds to `Logger`. It calls them between a model's head and its loss."""
    return [getattr(logging.Logger, name) for name in ("warning_once", "info_once") if hasattr(logging.Logger, name)]
