"""Changes to the checks that decide whether a captured graph fits a call.

They are made from inside the backend, so that they hold under a plain `torch.compile` too.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from ort_strategy.dynamo.aliasing import aliasing_guards
from ort_strategy.dynamo.assumptions import UnguardedAssumptions
from ort_strategy.dynamo.checkpointing_hooks import has_no_others
from ort_strategy.ops import bridges, registrations
from ort_strategy.options import SkipCheck
from ort_strategy.torch_compat.dynamo import source_value
from ort_strategy.torch_compat.guard_facts import Reader
from ort_strategy.torch_compat.guards import clear_guards, distrust_dict_tags
from ort_strategy.torch_compat.modules import owner_of
from ort_strategy.torch_compat.private import (
    AttrSource,
    DeletedGuardManagerWrapper,
    GlobalStateSource,
    Guard,
    GuardBuilder,
    InstructionTranslator,
    OutputGraph,
    Source,
    cache_entry_list,
    dynamo_config,
)

REGISTRATION = "a symbolic, gradient or bridge was registered"
GLOBAL_SETTING = "a global setting of torch changed"


def adjust_guards(skip_check: SkipCheck) -> None:
    """Adjust the guards of the frame that Dynamo is converting."""
    output = InstructionTranslator.current_tx().output
    guards = output.guards
    replacements = {
        GuardBuilder.GLOBAL_STATE: functools.partial(guard_global_state, assumptions=UnguardedAssumptions.of(output)),
        # By default Dynamo takes a module that has no hooks to stay so, and a hook added later never fires.
        GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT: GuardBuilder.SEQUENCE_LENGTH,
    }
    adjusted = [
        dataclasses.replace(guard, create_fn=replacements[guard.create_fn], _hash=None)
        if guard.create_fn in replacements
        else _past_needless_hooks(_past_problem_type(guard, output), output)
        for guard in guards
    ]
    if SkipCheck.BUILD_GRADIENT in skip_check:
        adjusted = list(_freeze_attributes(adjusted, output))
    clear_guards(guards)
    for guard in (*adjusted, *aliasing_guards(output), GlobalStateSource().make_guard(_count_against_owner)):
        guards.add(guard, collect_debug_stack=False)


def guard_global_state(builder: GuardBuilder, guard: Guard, assumptions: UnguardedAssumptions) -> None:
    """Dynamo's guard on torch's settings, less the thread count, which concerns sessions. Ours join it."""
    manager = builder.check_fn_manager
    assert manager.output_graph is not None
    state = manager.global_state = manager.output_graph.global_state_guard
    distrust_dict_tags(builder)
    root = builder.guard_manager.root
    root.add_lambda_guard(lambda _: state.check() or state.reason() == "num_threads ", [GLOBAL_SETTING], None)
    revisions = registrations.revision(), bridges.revision()
    root.add_lambda_guard(lambda _: (registrations.revision(), bridges.revision()) == revisions, [REGISTRATION], None)
    for failure, check in assumptions.checks():
        root.add_lambda_guard(check, [failure], None)


def _past_problem_type(guard: Guard, output: OutputGraph) -> Guard:
    """A classifier of transformers fills in `config.problem_type` on its first call, and goes on as if it had been set.

    So the graph of that call also fits the next.
    """
    source, effects = guard.originating_source, output.side_effects
    if getattr(source, "member", None) != "problem_type" or source_value(output, source) is not None:
        return guard
    config = source_value(output, source.base)  # type: ignore[attr-defined]
    is_theirs = guard.user_stack and "transformers" in Path(guard.user_stack[-1].filename).parts
    if not (is_theirs and config in effects and effects.has_pending_mutation_of_attr(effects[config], "problem_type")):
        return guard
    settled = effects.load_attr(effects[config], "problem_type").as_python_constant()
    return dataclasses.replace(guard, create_fn=functools.partial(_guard_unset_or, settled=settled), _hash=None)


def _guard_unset_or(builder: GuardBuilder, guard: Guard, settled: str) -> None:
    check = functools.partial(_is_unset_or, settled=settled)
    builder.get_guard_manager(guard).add_lambda_guard(check, [f"{guard.name} == {settled!r}"], None)


def _is_unset_or(value: object, settled: str) -> bool:
    return value in (None, settled)


def _past_needless_hooks(guard: Guard, output: OutputGraph) -> Guard:
    """If tracing has passed over all the hooks of a table, any number of their like may join them."""
    source: Any = guard.originating_source
    while source is not None and getattr(source, "member", None) != "_forward_hooks":
        source = getattr(source, "base", None)
    table = source and source_value(output, source)
    is_passed_over = table and has_no_others(table) and dynamo_config.ignore_logging_functions >= set(table.values())
    return source.base.make_guard(_guard_no_other_hooks) if is_passed_over else guard


def _guard_no_other_hooks(builder: GuardBuilder, guard: Guard) -> None:
    text = f"{guard.name}._forward_hooks is as before"
    builder.get_guard_manager(guard).add_lambda_guard(_has_no_other_hooks, [text], None)


def _has_no_other_hooks(module: nn.Module) -> bool:
    return has_no_others(module._forward_hooks)


OWN_READERS: dict[Any, Reader] = {_guard_unset_or: _is_unset_or, _guard_no_other_hooks: _has_no_other_hooks}
"""What each of the package's guards on a value asks of it."""


def _count_against_owner(builder: GuardBuilder, guard: Guard) -> None:
    """Count this graph towards its own model's recompile limit, and not that of every model with the same code.

    Dynamo does that for the objects that a graph is tied to. Naming one without a guard leaves the graph shareable.
    """
    # Graphs that Dynamo has dropped, and dead references, would count against everybody.
    nobody: weakref.ref[object] = weakref.ref(nn.Module)
    for entry in cache_entry_list(builder.f_code):
        if isinstance(entry.guard_manager, DeletedGuardManagerWrapper):
            entry.guard_manager.id_matched_objs[""] = nobody
    frame_locals = builder.scope["L"]
    if (owner := owner_of(frame_locals)) is not None:
        name = next(name for name, value in frame_locals.items() if value is owner)
        tied = builder.id_matched_objs
        tied[name] = weakref.ref(owner)
        weakref.finalize(owner, tied.__setitem__, name, nobody)


def _freeze_attributes(guards: Iterable[Guard], output: OutputGraph) -> Iterable[Guard]:
    """Check which module a plain attribute belongs to, in place of its value."""
    for guard in guards:
        module_source = _holder_of_frozen_attribute(guard.originating_source, output)
        yield guard if module_source is None else module_source.make_guard(GuardBuilder.ID_MATCH)


def _holder_of_frozen_attribute(source: Source, output: OutputGraph) -> Source | None:
    while not isinstance(source, AttrSource):
        base = getattr(source, "base", None)
        if base is None or base.name != source.name:  # Sources that only tag their base have its name.
            return None
        source = base
    if source.member == "training" or not source.base.guard_source.is_unspecialized_nn_module():
        return None
    module = source_value(output, source.base)
    if not (isinstance(module, nn.Module) and isinstance(vars(module).get(source.member), int | float | str)):
        return None
    effects = output.side_effects
    written = module in effects and effects.has_pending_mutation_of_attr(effects[module], source.member)
    return None if written else source.base
