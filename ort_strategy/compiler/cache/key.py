"""The name under which a graph is kept. It changes with anything that would change the compiled graph."""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy
import sympy
import torch
from torch import fx

import ort_strategy
from ort_strategy.compiler.cache import description
from ort_strategy.compiler.cache.assumptions import Assumptions
from ort_strategy.compiler.cache.fingerprint import fingerprint
from ort_strategy.ops.backend import Backend
from ort_strategy.ops.registrations import user_gradients, user_symbolics
from ort_strategy.options import Options
from ort_strategy.runtime.native import LIBRARY_SUFFIX
from ort_strategy.runtime.ort import onnxruntime

# These act before a graph exists, or when a plan is loaded.
_OPTIONS_OUTSIDE_PLANS = {"capture", "exclude", "skip_check", "strict", "save_onnx", "cache_dir", "cuda_graphs"}


def _installation() -> Iterable[Any]:
    """An editable install changes without a new version, so this package is known by its files."""
    package = Path(ort_strategy.__file__).parent
    libraries = (file for folder in ort_strategy.__path__ for file in Path(folder).glob(f"lib/*{LIBRARY_SUFFIX}"))
    for file in sorted(filter(Path.is_file, {*package.rglob("*.py"), *libraries})):
        with file.open("rb") as content:
            yield f"{file.parent.name}/{file.name}", hashlib.file_digest(content, "sha256").digest()
    yield [str(library.__version__) for library in (torch, onnxruntime, sympy, numpy)]
    yield [[each.version for each in metadata.distributions(name=name)] for name in ("onnx", "onnx-weekly", "onnx-ir")]
    yield sys.version, torch.version.git_version, onnxruntime.get_build_info(), onnxruntime.get_available_providers()


# Taken on import: a file that is edited later is not the code that runs.
_INSTALLATION = fingerprint(list(_installation()))


def registrations() -> str:
    """The user's symbolics and gradients, as they are now."""
    return fingerprint(
        [{str(op): rule for op, rule in rules.items()} for rules in (user_symbolics(), user_gradients())]
    )


def circumstances(options: Options) -> str:
    """All that is the same for any graph that is compiled now. Raises if some of it cannot be seen."""
    chosen = {f.name: getattr(options, f.name) for f in fields(options) if f.name not in _OPTIONS_OUTSIDE_PLANS}
    return fingerprint([_INSTALLATION, chosen, registrations(), description.describe_settings()])


@dataclass(frozen=True)
class Dependencies:
    """The functions and operators that a graph names, but whose insides it does not show."""

    callees: list[Any]
    digest: str

    @classmethod
    def of(cls, callees: list[Any], options: Options, backend: Backend) -> "Dependencies":
        return cls(callees, fingerprint([circumstances(options), backend, callees]))


def key_of(
    module: fx.GraphModule, inputs: Sequence[Any], assumptions: Assumptions, options: Options, backend: Backend
) -> tuple[str, Dependencies]:
    """Raises if there is any doubt that the key would cover everything."""
    text, callees = description.describe_graph(module)
    dependencies = Dependencies.of(callees, options, backend)
    traced = text, description.describe_inputs(module, inputs), assumptions.describe()
    return fingerprint([dependencies.digest, traced]), dependencies
