"""Dynamo's guards."""

import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, cast

from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, GuardsSet

from ort_strategy.torch_compat.modules import has_no_hooks
from ort_strategy.torch_compat.private import IS_BEFORE_2_13

_SHORTCUTS = (
    # A tensor is not checked while the dictionary that holds it is unchanged.
    "skip_tensor_guards_with_matching_dict_tags",
    # Nor is anything under a module whose dictionaries are unchanged. On by default before 2.12.
    "use_recursive_dict_tags_for_guards",
    # A function's default arguments are taken never to change. On by default before 2.12.
    "skip_guards_on_constant_func_defaults",
)

# 2.13 and later notice `requires_grad_()` all the same. That is in C++, where no name shows it.
_MISSES_UNFREEZING = IS_BEFORE_2_13

GUARD_SETTINGS = {name: False for name in _SHORTCUTS if _MISSES_UNFREEZING and hasattr(config, name)}
"""Dynamo's settings that give the guards of later releases."""


def distrust_dict_tags(builder: GuardBuilder) -> None:
    """`requires_grad_()` changes no dictionary, nor a new hook that of its module. So Dynamo's shortcuts miss them.

    A plain `torch.compile` builds its guards with the user's settings, so ours go on this builder alone.
    """
    if GUARD_SETTINGS:
        reference, manager_of = weakref.ref(builder), GuardBuilder.get_guard_manager

        def with_settings(guard: Guard) -> Any:
            with config.patch(GUARD_SETTINGS):
                return manager_of(cast(GuardBuilder, reference()), guard)

        vars(builder)["get_guard_manager"] = with_settings  # It holds the frame's locals, so it must not be in a cycle.
    vars(builder.guard_manager)["find_tag_safe_roots"] = lambda: None


def clear_guards(guards: GuardsSet) -> None:
    if hasattr(guards, "clear"):  # 2.13 and later.
        guards.clear()
    else:
        vars(guards).update(vars(GuardsSet()))


def without_repeats(guards: Iterable[Guard]) -> list[Guard]:
    """Dynamo tells partial functions apart by identity, and so has some guards once for each time that it asked."""

    def question(create: Any) -> Hashable:
        is_on_a_name = isinstance(create, functools.partial) and list(create.keywords) == ["attr"]
        return (create.func, create.keywords["attr"]) if is_on_a_name else create

    return list({(x.originating_source, question(x.create_fn)): x for x in guards}.values())


def identity_counts(builder: GuardBuilder, guard: Guard) -> None:
    """Builds nothing. One guard checks all the objects that have this mark, which goes with a block's copies."""


def no_hooks(builder: GuardBuilder, guard: Guard) -> None:
    """Builds a guard on a module, in place of one on each of its tables."""
    text = f"not {guard.name}._forward_hooks"
    builder.get_guard_manager(guard).add_lambda_guard(has_no_hooks, [text], guard.user_stack)
