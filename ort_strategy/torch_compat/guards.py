"""Dynamo's guards."""

from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder
from torch._guards import GuardsSet


def _is_on_by_default(setting: str) -> bool:
    entry = vars(config)["_config"].get(setting)
    return entry is not None and entry.default is True


# On before 2.12: no guard under a module is checked while its dictionaries are unchanged.
_TRUST_DICT_TAGS = "use_recursive_dict_tags_for_guards"
# On before 2.12: a function's default arguments are taken never to change.
_TRUST_DEFAULTS = "skip_guards_on_constant_func_defaults"

GUARD_SETTINGS = dict.fromkeys(filter(_is_on_by_default, [_TRUST_DICT_TAGS, _TRUST_DEFAULTS]), False)
"""Dynamo's settings that give the guards of later releases."""


def distrust_dict_tags(builder: GuardBuilder) -> None:
    """`requires_grad_()` changes no dictionary, so a parameter that is unfrozen would get no gradient.

    The setting is out of reach under a plain `torch.compile`, so the guards that are being built are changed instead.
    """
    if _TRUST_DICT_TAGS in GUARD_SETTINGS:
        vars(builder.guard_manager)["find_tag_safe_roots"] = lambda: None


def clear_guards(guards: GuardsSet) -> None:
    if hasattr(guards, "clear"):  # 2.13 and later.
        guards.clear()
    else:
        vars(guards).update(vars(GuardsSet()))
