"""One Dynamo graph's place in the cache. Whatever goes wrong here is a miss, never a failed export."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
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
from ort_strategy.compiler.cache.folder import Folder
from ort_strategy.compiler.cache.key import key_of, registrations
from ort_strategy.errors import ORTWarning
from ort_strategy.ops.backend import Backend
from ort_strategy.options import Options

T = TypeVar("T")

_log = logging.getLogger("ort_strategy.cache")
_warned_of: set[Path] = set()


@dataclass(frozen=True)
class _Restart:
    """Tracing ended by asking Dynamo to start again, with these floats as constants."""

    floats: frozenset[str]


class Entry:
    """Without a key, it finds nothing and stores nothing."""

    def __init__(self, options: Options, backend: Backend) -> None:
        self._options, self._backend = options, backend
        self._key: str | None = None
        self._facts: list[sympy.Basic] = []
        """What tracing assumed beyond the key. Graphs that differ in this are variants of one key."""

    def find_or_trace(self, module: fx.GraphModule, inputs: Sequence[Any], trace: Callable[[], T]) -> tuple[T, bool]:
        """What `trace` gives, and whether it was spared. Either way Dynamo learns what it has to guard."""
        if self._options.save_ir:  # A hit would skip the passes that the user wants to see.
            return trace(), False
        with self._or_uncached():
            self._folder = Folder.at(self._options.cache_dir)
            self._registrations = registrations()
            assumptions = Assumptions()
            self._key = key_of(module, inputs, assumptions, self._options, self._backend)
        if self._key is None:
            return trace(), False

        for facts, content in self._variants(self._key):
            if assumptions.hold(facts):
                if isinstance(content, _Restart):
                    restart_with_constant(content.floats)
                assumptions.adopt(facts)
                self._facts = facts
                return content, True

        known = set(assumptions.facts())
        try:
            content = trace()
        except FloatsAreConstants:
            self.store(_Restart(constant_floats()))
            raise
        self._facts = [fact for fact in assumptions.facts() if fact not in known]
        return content, False

    def store(self, content: object) -> None:
        with self._or_uncached():
            # A symbolic may read a variable that has changed since the key was made.
            if self._key and registrations() != self._registrations:
                self.give_up("what its symbolics or gradients refer to has changed")
            if self._key:
                payload = pickling.dumps((self._facts, content))
                with self._or_warn():
                    self._folder.write(self._key, fingerprint(self._facts)[:8], payload)

    def give_up(self, reason: object) -> None:
        _log.info("A graph is not cached: %s", reason)
        self._key = None

    def _variants(self, key: str) -> Iterator[tuple[list[sympy.Basic], Any]]:
        files = []
        with self._or_warn():
            files = self._folder.variants(key)
        for file in files:
            variant = None
            with self._or_warn(), contextlib.suppress(FileNotFoundError):
                variant = pickle.loads(self._folder.read(file))
            if variant:
                yield variant

    @contextlib.contextmanager
    def _or_uncached(self) -> Iterator[None]:
        try:
            yield
        except Warning:  # The user has turned warnings into errors.
            raise
        except Exception as error:  # The user's objects may fail in any way when they are looked into.
            self.give_up(error)

    @contextlib.contextmanager
    def _or_warn(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._folder.path not in _warned_of:
                _warned_of.add(self._folder.path)
                message = f"The cache in {self._folder.path} could not be used, so start-up takes longer: {error}"
                warnings.warn(message, ORTWarning, stacklevel=1)
