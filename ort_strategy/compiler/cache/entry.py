"""One Dynamo graph's place in the cache. Whatever goes wrong here is a miss, never a failed export."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
from torch import fx

from ort_strategy.compiler.cache import pickling
from ort_strategy.compiler.cache.assumptions import (
    Assumptions,
    FloatsAreConstants,
    constant_floats,
    restart_with_constant,
)
from ort_strategy.compiler.cache.fingerprint import fingerprint
from ort_strategy.compiler.cache.key import Dependencies, key_of, registrations
from ort_strategy.compiler.cache.store import Store, failure_reported_to, log
from ort_strategy.ops.backend import Backend
from ort_strategy.options import Options

T = TypeVar("T")


@dataclass(frozen=True)
class Location:
    key: str
    facts: list[sympy.Basic]
    """What tracing assumed beyond the key. Graphs that differ in this are variants of one key."""

    @property
    def variant(self) -> str:
        return fingerprint(self.facts)[:8]


@dataclass(frozen=True)
class _Restart:
    """Tracing ended by asking Dynamo to start again, with these floats as constants."""

    floats: frozenset[str]


class Entry:
    """Without a location, it finds nothing and stores nothing."""

    def __init__(self, options: Options, backend: Backend) -> None:
        self._options, self._backend = options, backend
        self.location: Location | None = None
        self.dependencies: Dependencies | None = None

    def describe(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """Make it the entry of the graph that Dynamo is converting."""
        if self._options.save_ir:  # A hit would skip the passes that the user wants to see.
            return
        with failure_reported_to(self.give_up):
            self._store, self._registrations = Store(self._options.cache_dir), registrations()
            key, self.dependencies = key_of(module, inputs, Assumptions(), self._options, self._backend)
            self.location = Location(key, [])

    def open(self, location: Location, dependencies: Dependencies) -> bool:
        """Make it the entry of a graph that another process converted, unless what that depends on has changed."""
        self._store, self._registrations = Store(self._options.cache_dir), registrations()
        if Dependencies.of(dependencies.callees, self._options, self._backend).digest == dependencies.digest:
            self.location = location
        return self.location is not None

    def ahead_of_other_processes(self) -> contextlib.AbstractContextManager[None]:
        return self._store.ahead_of_other_processes(self.location.key) if self.location else contextlib.nullcontext()

    def find_or_trace(self, trace: Callable[[], T]) -> tuple[T, bool]:
        """What `trace` gives, and whether it was spared. Either way Dynamo learns what it has to guard."""
        if self.location is None:
            return trace(), False
        key, assumptions = self.location.key, Assumptions()
        for facts, content in self._store.variants(key):
            if assumptions.hold(facts):
                if isinstance(content, _Restart):
                    restart_with_constant(content.floats)
                assumptions.adopt(facts)
                self.location = Location(key, facts)
                return content, True

        known = set(assumptions.facts())
        try:
            content = trace()
        except FloatsAreConstants:
            self.store(_Restart(constant_floats()))
            raise
        self.location = self.location and Location(key, [fact for fact in assumptions.facts() if fact not in known])
        return content, False

    def read(self) -> Any:
        """What is stored there now, if anything is."""
        found = self.location and self._store.read(self.location.key, self.location.variant)
        return found[1] if found and not isinstance(found[1], _Restart) else None

    def store(self, content: object) -> None:
        with failure_reported_to(self.give_up):
            # A symbolic may read a variable that has changed since the key was made.
            if self.location and registrations() != self._registrations:
                self.give_up("what its symbolics or gradients refer to has changed")
            if place := self.location:
                self._store.write(place.key, place.variant, pickling.dumps((place.facts, content)))

    def give_up(self, reason: object) -> None:
        log.info("A graph is not cached: %s", reason)
        self.location = None
