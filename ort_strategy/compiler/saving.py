"""Writes a plan's ONNX models where the user can look at them."""

import zipfile
from pathlib import Path

import filelock
import torch.distributed

from ort_strategy.runtime.plan import Plan, SessionStep


def save_models(plan: Plan, destination: Path, name: str) -> None:
    """Write one file for each session into a folder, or into an archive if `destination` ends in `.zip`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        name = f"rank{torch.distributed.get_rank()}_{name}"
    models = [step.model for step in plan.steps if isinstance(step, SessionStep)]
    files = {f"{name}{f'_part{part}' * (len(models) > 1)}.onnx": model for part, model in enumerate(models, start=1)}
    try:
        (_add_to_archive if destination.suffix.lower() == ".zip" else _add_to_folder)(destination, files)
    except (OSError, zipfile.BadZipFile) as error:
        raise OSError(f"save_onnx cannot write to {destination}: {error}") from error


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
