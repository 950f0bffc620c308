"""The cache's files: a bad one is a miss with one warning, and the folder stays private and bounded."""

import os
import stat
import threading
import warnings

import pytest
from capture_kit import Pair, mlp

from ort_strategy.cli import main
from ort_strategy.compiler.cache import folder
from ort_strategy.compiler.cache.folder import CacheError, Folder
from ort_strategy.errors import ORTWarning

KEY, VARIANT = "a" * 32, "0" * 8


def is_served(**options):
    pair = Pair(mlp(), **options)
    pair.check()
    return "cached" in str(pair.report)


def warnings_of_two_misses(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not is_served(**options)
        Pair(mlp(5), **options).check()
    return [str(warning.message) for warning in caught if warning.category is ORTWarning]


def test_a_damaged_entry_is_a_miss_and_is_replaced(cache_dir):
    assert not is_served()
    for file in cache_dir.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    (message,) = warnings_of_two_misses()
    assert "is damaged" in message
    assert is_served()


def test_nothing_is_loaded_from_a_folder_that_others_can_write(cache_dir):
    assert not is_served()
    cache_dir.chmod(0o777)
    stored = set(cache_dir.iterdir())
    (message,) = warnings_of_two_misses()
    assert "other users can write" in message
    assert set(cache_dir.iterdir()) == stored


def test_a_folder_that_cannot_be_made_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    (message,) = warnings_of_two_misses(cache_dir=tmp_path / "file" / "cache")
    assert str(tmp_path) in message


@pytest.fixture
def stored(cache_dir):
    Folder(cache_dir).write(KEY, VARIANT, b"plan")
    return Folder(cache_dir), next(cache_dir.iterdir())


def test_the_folder_and_its_files_are_private(stored):
    cache, file = stored
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.path, file)] == [0o700, 0o600]
    assert cache.read(file) == b"plan"


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: b"foreign" * 20, lambda data: data[:-1] + b"?"])
def test_a_changed_file_is_refused(stored, spoil):
    cache, file = stored
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(CacheError, match="damaged"):
        cache.read(file)


def test_a_file_under_another_key_is_refused(stored):
    cache, file = stored
    with pytest.raises(CacheError, match="damaged"):
        cache.read(file.rename(file.with_name(file.name.replace("a", "b", 1))))


def test_a_file_that_others_own_or_can_write_is_refused(stored, monkeypatch):
    cache, file = stored
    file.chmod(0o620)
    with pytest.raises(CacheError, match="other users can write"):
        cache.read(file)
    file.chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    with pytest.raises(CacheError, match="another user"):
        cache.read(file)


def test_a_reader_sees_whole_files_while_others_write(stored):
    cache, file = stored
    payloads = [bytes([n]) * 100_000 for n in range(4)]
    writers = [threading.Thread(target=lambda p=p: [cache.write(KEY, VARIANT, p) for _ in range(20)]) for p in payloads]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert cache.read(file) in [b"plan", *payloads]
    assert list(cache.path.iterdir()) == [file]


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 2500), ("MAX_FILES", 2)])
def test_the_least_recently_used_files_make_room(cache_dir, monkeypatch, limit, value):
    monkeypatch.setattr(folder, limit, value)
    cache = Folder(cache_dir)
    for age, name in enumerate("ab"):
        cache.write(name * 32, VARIANT, bytes(1000))
        os.utime(*cache.variants(name), (age, age))
    cache.read(*cache.variants("a"))
    cache.write("c" * 32, VARIANT, bytes(1000))
    assert sorted(file.name[0] for file in cache_dir.iterdir()) == ["a", "c"]


def test_the_default_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Folder.at(None).path == tmp_path / "ort-strategy"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Folder.at(None).path.is_relative_to(tmp_path)


def test_the_command_shows_and_clears_only_our_files(stored, capsys):
    cache, _ = stored
    (cache.path / "notes.plan").touch()
    assert main(["cache"]) == 0
    assert f"{cache.path}: 1 entries" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert [file.name for file in cache.path.iterdir()] == ["notes.plan"]
    cache.path.chmod(0o777)
    assert main(["cache", "--dir", str(cache.path)]) == 1
    assert "other users can write" in capsys.readouterr().err
