"""Writes ONNX models and the IR where the user can look at them."""

import itertools
import zipfile
from pathlib import Path

import filelock
import torch.distributed

from ort_strategy.ir import Graph
from ort_strategy.runtime.plan import Plan, SessionStep


def save_models(plan: Plan, destination: Path, name: str) -> None:
    """Write one file for each session into a folder, or into an archive if `destination` ends in `.zip`."""
    models = [step.model.serialised for step in plan.steps if isinstance(step, SessionStep)]
    files = {f"{name}{f'_part{part}' * (len(models) > 1)}.onnx": model for part, model in enumerate(models, start=1)}
    _save(files, destination, "save_onnx")


class IRWriter:
    """Writes the graphs of one export as text, numbered in the order of the passes, if it has a destination."""

    def __init__(self, destination: Path | None, name: str) -> None:
        self._destination, self._name, self._numbers = destination, name, itertools.count(1)

    def write(self, part: str, after: str, graph: Graph) -> None:
        if self._destination:
            name = f"{self._name}_{next(self._numbers):02}_{part}_{after}.txt"
            _save({name: f"{graph}\n".encode()}, self._destination, "save_ir")


def _save(files: dict[str, bytes], destination: Path, setting: str) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        files = {f"rank{torch.distributed.get_rank()}_{name}": content for name, content in files.items()}
    try:
        (_add_to_archive if destination.suffix.lower() == ".zip" else _add_to_folder)(destination, files)
    except (OSError, zipfile.BadZipFile) as error:
        raise OSError(f"{setting} cannot write to {destination}: {error}") from error


def _add_to_folder(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _add_to_archive(path: Path, files: dict[str, bytes]) -> None:
    """An archive cannot replace a member, so it is written anew. Ranks take turns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            with zipfile.ZipFile(path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()} | files
        draft = path.with_name(f".{path.name}.draft")
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        draft.replace(path)
