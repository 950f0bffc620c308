"""Dynamo guards six empty tables of hooks for each module that is called. They would be half of a model's guards."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import nn_module
from torch._guards import Guard, Source

from ort_strategy.torch_compat.dynamo import is_found_from_frame, source_value
from ort_strategy.torch_compat.guards import no_hooks
from ort_strategy.torch_compat.modules import has_no_hooks
from ort_strategy.torch_compat.names import Patch, around


def one_guard_for_no_hooks() -> Patch:
    @functools.lru_cache(maxsize=1)  # A module's tables are guarded one after another.
    def is_without_hooks(tx: InstructionTranslator, source: Source) -> bool:
        module = is_found_from_frame(source) and source_value(tx.output, source)
        return isinstance(module, nn.Module) and has_no_hooks(module)

    def merged(guard: Guard) -> Guard:
        if guard.create_fn is not GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            return guard
        module = guard.originating_source.base  # type: ignore[attr-defined]
        return module.make_guard(no_hooks) if is_without_hooks(InstructionTranslator.current_tx(), module) else guard

    def install(original: Callable[..., None], *guards: Guard, **settings: Any) -> None:
        original(*map(merged, guards), **settings)

    return around(nn_module, "install_guard", install)
