"""The cache's folder as a place for objects. Whatever goes wrong here is a miss, never a failed export."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ort_strategy.compiler.cache.folder import Folder
from ort_strategy.errors import ORTWarning

log = logging.getLogger("ort_strategy.cache")
_warned_of: set[Path] = set()


class Store:
    def __init__(self, path: Path | None) -> None:
        self._folder = Folder.at(path)

    def variants(self, key: str) -> Iterator[Any]:
        """The most recently used comes first."""
        files = []
        with self._or_warn():
            files = self._folder.variants(key)
        return filter(None, map(self._load, files))

    def read(self, key: str, variant: str) -> Any:
        return self._load(self._folder.file(key, variant))

    def write(self, key: str, variant: str, payload: bytes) -> None:
        with self._or_warn():
            self._folder.write(key, variant, payload)

    @contextlib.contextmanager
    def ahead_of_other_processes(self, key: str) -> Iterator[None]:
        """Of the processes that get here at once, one goes on, and the others when it is done."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Each then does the work itself.
                stack.enter_context(self._folder.first_come(key))
            yield

    def _load(self, file: Path) -> Any:
        with self._or_warn(), contextlib.suppress(FileNotFoundError):
            return pickle.loads(self._folder.read(file))
        return None

    @contextlib.contextmanager
    def _or_warn(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._folder.path not in _warned_of:
                _warned_of.add(self._folder.path)
                message = f"The cache in {self._folder.path} could not be used, so start-up takes longer: {error}"
                warnings.warn(message, ORTWarning, stacklevel=1)


@contextlib.contextmanager
def failure_reported_to(give_up: Callable[[Exception], None]) -> Iterator[None]:
    """The user's objects may fail in any way when they are looked into."""
    try:
        yield
    except Warning:  # The user has turned warnings into errors.
        raise
    except Exception as error:
        give_up(error)
