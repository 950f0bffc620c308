"""AOTAutograd."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._functorch.aot_autograd import prepare_aot_module_simplified

# Before 2.12: an argument for Inductor's CUDA graphs, which has no default.
_REMOVED = {"boxed_forward_device_index"}.intersection(inspect.signature(prepare_aot_module_simplified).parameters)


def prepare_module(module: fx.GraphModule, inputs: Sequence[Any], decompositions: dict[Any, Any]) -> tuple[Any, ...]:
    """The function to trace, its fake inputs, and the settings to trace it with."""
    flags: dict[str, Any] = {"keep_inference_input_mutations": False, "ignore_shape_env": False, "flatten": False}
    flags.update(dict.fromkeys(_REMOVED))
    return prepare_aot_module_simplified(module, inputs, None, decompositions, **flags)
