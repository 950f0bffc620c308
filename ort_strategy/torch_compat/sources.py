"""Dynamo's sources: the paths from a frame's locals and globals to what it has read."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch._dynamo.source import NNModuleSource
from torch._guards import ChainedSource, Guard, Source

from ort_strategy.torch_compat.private import closure_variables

MISSING = object()

compiled = functools.lru_cache(maxsize=4096)(functools.partial(compile, filename="<source>", mode="eval"))


class Values(dict[Source, Any]):
    """What each source names in one frame, or else `MISSING`."""

    def __init__(self, frame_locals: Mapping[str, Any], frame_globals: Mapping[str, Any]) -> None:
        self._scope = {**closure_variables(), "L": frame_locals, "G": frame_globals}

    def __missing__(self, source: Source) -> Any:
        is_chained = isinstance(source, ChainedSource)
        base = self[source.base] if is_chained else None  # type: ignore[attr-defined]
        try:
            text = source._name_template.format("base") if is_chained else source.name
            value = MISSING if base is MISSING else eval(compiled(text), self._scope, {"base": base})
        except (AttributeError, LookupError, NameError, TypeError, ValueError):
            value = MISSING
        self[source] = value
        return value


class Rebasing(dict[Source, Source]):
    """Given replacements for some sources, it has them for all that lead through those. Others map to themselves."""

    def __missing__(self, source: Source) -> Source:
        kind: Any = type(source)
        parts = {name: getattr(source, name) for name in _fields(kind)}
        moved = {name: self[part] for name, part in parts.items() if isinstance(part, Source) and self.moves(part)}
        self[source] = new = kind(**parts | moved) if moved else source
        return new

    def moves(self, source: Source | None) -> bool:
        # A source keeps its hash, and comparing two walks along both.
        return source is not None and (hash(new := self[source]) != hash(source) or new != source)

    def guard(self, guard: Guard) -> Guard:
        """A new one, which has not been built."""
        create: Any = guard.create_fn
        if isinstance(create, functools.partial):
            # A tensor's guard may hold the tensor, which it would otherwise look up.
            keywords = {key: self[x] if isinstance(x, Source) else x for key, x in create.keywords.items()}
            keywords.pop("value", None)
            create = functools.partial(create.func, *create.args, **keywords)
        return Guard(self[guard.originating_source], create, user_stack=guard.user_stack)


def constructor_arguments(source: Any) -> tuple[Any, ...]:
    return tuple(getattr(source, name) for name in _fields(source.__class__))


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def chain(source: Source) -> Iterator[Source]:
    """It, and each that it leads through."""
    yield source
    if isinstance(source, ChainedSource):
        yield from chain(source.base)


def untagged(source: Source) -> Source:
    """Without the marks that it names a module."""
    return untagged(source.base) if isinstance(source, NNModuleSource) else source
