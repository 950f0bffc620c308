"""The cache's files. Loading one runs code, so only a folder and a file that nobody else can write are read."""

import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

MAX_BYTES = 512 * 2**20
MAX_FILES = 2000

_LONGEST_WAIT = 300  # Seconds. The process that holds a lock may have been stopped.
_USER_CACHES = {"darwin": "Library/Caches", "win32": "AppData/Local"}
_FORMAT = b"ort-strategy cache\n"
# The user may name a folder that holds other things. Those are never read, counted or removed.
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}\.plan(\.\w+\.draft)?")


class CacheError(OSError):
    """A folder or a file that must not be used."""


@dataclass(frozen=True)
class Folder:
    """Holds any number of variants for each key. Methods raise `OSError`."""

    path: Path

    @classmethod
    def at(cls, path: Path | None) -> "Folder":
        """Without a path, this package's place in the user's cache folder."""
        if path is None:
            caches = Path(os.environ.get("XDG_CACHE_HOME", ""))
            if not caches.is_absolute():
                caches = Path.home() / _USER_CACHES.get(sys.platform, ".cache")
            path = caches / "ort-strategy"
        return cls(path.absolute())

    def file(self, key: str, variant: str) -> Path:
        return self.path / f"{key}-{variant}.plan"

    @contextlib.contextmanager
    def first_come(self, key: str) -> Iterator[None]:
        """The first process holds a lock within this block. The others wait for it, and then go on side by side."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.check()
        file = self.path / f"{key}.lock"
        lock = filelock.FileLock(file, mode=0o600)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            with lock.acquire(_LONGEST_WAIT):
                pass
        try:
            yield
        finally:
            lock.release()
            with contextlib.suppress(OSError):
                file.unlink()

    def variants(self, key: str) -> list[Path]:
        return [file for file in self.files(key) if file.suffix == ".plan"]

    def files(self, prefix: str = "") -> dict[Path, os.stat_result]:
        """Our files, the most recently used first."""
        found = {}
        for name in os.listdir(self.path) if self.path.exists() else ():
            if name.startswith(prefix) and _OURS.fullmatch(name):
                with contextlib.suppress(FileNotFoundError):  # Another process may be making room.
                    found[self.path / name] = (self.path / name).lstat()
        return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime_ns))

    def check(self) -> None:
        if self.path.exists():
            _check_private(self.path, self.path.stat())

    def read(self, file: Path) -> bytes:
        self.check()
        with file.open("rb") as stream:
            # Asking the open file leaves no moment in which to swap it.
            _check_private(file, os.fstat(stream.fileno()))
            header, payload = stream.read(len(_header(file, b""))), stream.read()
        if header != _header(file, payload):
            raise CacheError(f"{file.name} is damaged, or was not written by ort-strategy")
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(file)
        return payload

    def write(self, key: str, variant: str, payload: bytes) -> None:
        """A reader sees a whole file or none, however many ranks write it at once."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.check()
        file = self.file(key, variant)
        descriptor, draft = tempfile.mkstemp(dir=self.path, prefix=f"{file.name}.", suffix=".draft")
        try:
            with open(descriptor, "wb") as stream:
                stream.write(_header(file, payload) + payload)
            os.replace(draft, file)
        finally:
            Path(draft).unlink(missing_ok=True)
        self.shrink_to(MAX_BYTES)

    def shrink_to(self, limit: int) -> None:
        """Keep the most recently used files that take less than `limit` bytes."""
        total = 0
        for count, (file, status) in enumerate(self.files().items()):
            total += status.st_size
            if total >= limit or count >= MAX_FILES:
                file.unlink(missing_ok=True)


def _header(file: Path, payload: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(file.name.encode() + payload).digest()


def _check_private(path: Path, status: os.stat_result) -> None:
    if not hasattr(os, "geteuid"):
        # On Windows `stat` tells neither the owner nor who may write, but a user's profile is closed to the others.
        if not path.resolve().is_relative_to(Path.home().resolve()):
            raise CacheError(f"{path} is outside {Path.home()}, so other users may be able to write to it")
    elif status.st_uid != os.geteuid():
        raise CacheError(f"{path} belongs to another user")
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise CacheError(f"other users can write to {path}, which `chmod go-w` would stop")
