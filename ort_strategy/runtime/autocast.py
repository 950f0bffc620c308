"""Dynamo's graphs enter and leave autocast by separate calls, so an error between the two would leave it on."""

import contextlib
from collections.abc import Iterator

import torch


def autocast_states() -> list[tuple[str, bool, torch.dtype]]:
    """Each kind of device, whether autocast is on for it, and its dtype."""
    return [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]


@contextlib.contextmanager
def autocast_restored_on_error() -> Iterator[None]:
    states = autocast_states()
    caches, depth = torch.is_autocast_cache_enabled(), torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        for kind, is_enabled, dtype in states:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(caches)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            pass
        torch.clear_autocast_cache()
        raise
