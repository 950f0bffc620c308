"""Says so plainly when a release of torch has moved a part of its private API that this package uses."""

import ast
import contextlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import torch._dynamo  # Some of the modules that it loads cannot be the first to be imported.

from ort_strategy.support import TORCH_CURE, is_tested_torch


def check_private_api() -> None:
    """The names are read off the source, so no list of them can fall behind."""
    names = {name for file in Path(__file__).parent.rglob("*.py") for name in private_names(file)}
    if missing := sorted(name for name in names if not _exists(name)):
        raise ImportError(
            f"torch {torch.__version__} lacks {', '.join(missing)}, which ort-strategy uses. {TORCH_CURE}"
        )


@contextlib.contextmanager
def suspecting_untested_torch() -> Iterator[None]:
    """A name may stay while its arguments or fields change. That shows only when it is used."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if is_tested_torch(torch.__version__):
            raise
        raise RuntimeError(
            f"torch {torch.__version__} seems to have changed an API that ort-strategy uses ({error}). {TORCH_CURE}"
        ) from error


def private_names(file: Path) -> set[str]:
    """Those of torch's that a source file requires."""
    return {name for name in _torch_names(ast.parse(file.read_bytes())) if re.search(r"\._(?!_)|\.experimental", name)}


def _torch_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "torch":
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Attribute) and (name := _dotted(node)).startswith("torch."):
        yield name
    if "optional" not in map(_dotted, getattr(node, "decorator_list", ())):
        for child in ast.iter_child_nodes(node):
            yield from _torch_names(child)


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _exists(name: str) -> bool:
    found, parts = torch, name.split(".")
    try:
        for depth, part in enumerate(parts[1:], start=2):
            found = getattr(found, part) if hasattr(found, part) else importlib.import_module(".".join(parts[:depth]))
    except ImportError:
        return False
    return True
