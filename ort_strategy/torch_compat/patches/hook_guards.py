"""Dynamo guards six empty tables of hooks for each module that is called. They would be half of a model's guards."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import nn_module
from torch._guards import Guard

from ort_strategy.torch_compat.dynamo import is_found_from_frame, source_value
from ort_strategy.torch_compat.guards import no_hooks
from ort_strategy.torch_compat.modules import has_no_hooks
from ort_strategy.torch_compat.names import Patch, around


def one_guard_for_no_hooks() -> Patch:
    def merged(guard: Guard) -> Guard:
        if guard.create_fn is not GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            return guard
        source: Any = guard.originating_source
        module = is_found_from_frame(source) and source_value(InstructionTranslator.current_tx().output, source.base)
        return source.base.make_guard(no_hooks) if isinstance(module, nn.Module) and has_no_hooks(module) else guard

    def install(original: Callable[..., None], *guards: Guard, **settings: Any) -> None:
        original(*map(merged, guards), **settings)

    return around(nn_module, "install_guard", install)
