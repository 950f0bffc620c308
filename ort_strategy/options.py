"""The settings a user can change, and the environment variables that they default from."""

import difflib
import enum
import functools
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ort_strategy import words
from ort_strategy.errors import ORTWarning

EVERYTHING = "*"
"""The `exclude` pattern that leaves the whole model in torch."""


class SkipCheck(enum.Flag):
    """Checks made on every call that a user may waive."""

    NONE = 0
    DEVICE = enum.auto()
    BUILD_GRADIENT = enum.auto()
    EXECUTION_AGENT = enum.auto()


_SKIP_CHECK_WORDS = {
    **SkipCheck.__members__,
    "SKIP_CHECK_DISABLED": SkipCheck.NONE,
    **{f"SKIP_CHECK_{flag.name}": flag for flag in SkipCheck},
}
_FALLBACK_WORDS = {
    f"FALLBACK_{policy}": policy
    for policy in (
        "DISABLE",
        "FORCE_TORCH_FORWARD",
        "FORCE_TORCH_BACKWARD",
        "UNSUPPORTED_DEVICE",
        "UNSUPPORTED_DATA",
        "UNSUPPORTED_TORCH_MODEL",
        "UNSUPPORTED_ONNX_MODEL",
        "BAD_INITIALIZATION",
    )
}


def _items(value: object) -> list[object]:
    if isinstance(value, str):
        return list(words.split(value))
    return list(value) if isinstance(value, Iterable) else [value]


def _skip_check(value: object, setting: str) -> SkipCheck:
    if any(str(item).upper() == "SKIP_CHECK_DISABLED" for item in _items(value)):  # It overrode the others.
        return SkipCheck.NONE
    flags = (
        item if isinstance(item, SkipCheck) else words.choose(str(item), _SKIP_CHECK_WORDS, setting)
        for item in _items(value)
    )
    return functools.reduce(operator.or_, flags, SkipCheck.NONE)


def _capture(value: object, setting: str) -> str:
    return words.choose(words.unquote(str(value)) or "modules", {"modules": "modules", "step": "step"}, setting)


def _names(value: object, setting: str) -> tuple[str, ...]:
    names = _items(value)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{setting} takes names as `named_modules()` gives them, not a {type(name).__name__}.")
    return tuple(words.unquote(str(name)) for name in names)


def _fraction(value: object, setting: str) -> float:
    try:
        fraction = float(words.unquote(str(value)))
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction <= 1:
        raise ValueError(f"{setting} must be a number from 0 to 1, not {value!r}.")
    return fraction


def _path(value: object, setting: str) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{setting} takes a path, not {value!r}.")
    text = words.unquote(os.fspath(value))
    return Path(text).expanduser() if text else None


def _fallback_policy(text: object, setting: str) -> set[str]:
    return {words.choose(word, _FALLBACK_WORDS, setting) for word in words.split(str(text))}


def _memory_level(text: object, setting: str) -> float:
    return words.choose(str(text), {"0": 1.0, "1": 0.5, "2": 0.25}, setting)


Reader = Callable[[object, str], object]

_READERS: dict[str, Reader] = {
    "skip_check": _skip_check,
    "strict": words.truth,
    "capture": _capture,
    "exclude": _names,
    "torch_rng": words.truth,
    "memory_budget": _fraction,
    "save_onnx": _path,
    "cache_dir": _path,
    "save_ir": _path,
    "cuda_graphs": words.truth,
}
_ORTMODULE_VARIABLES: dict[str, tuple[str, Reader]] = {
    "skip_check": ("ORTMODULE_SKIPCHECK_POLICY", _skip_check),
    "strict": ("ORTMODULE_FALLBACK_POLICY", lambda text, setting: "DISABLE" in _fallback_policy(text, setting)),
    "memory_budget": ("ORTMODULE_MEMORY_OPT_LEVEL", _memory_level),
    "save_onnx": ("ORTMODULE_SAVE_ONNX_PATH", _path),
    "cache_dir": ("ORTMODULE_CACHE_DIR", _path),
}
_HONOURED = {
    "ORTMODULE_LOG_LEVEL",
    "ORT_STRATEGY_BFLOAT16",
    "ORT_STRATEGY_ISA",
    *(f"ORT_STRATEGY_{name.upper()}" for name in _READERS),
    *(variable for variable, _ in _ORTMODULE_VARIABLES.values()),
}


def _from_environment(name: str, default: object) -> Any:
    sources = [(f"ORT_STRATEGY_{name.upper()}", _READERS[name])]
    if name in _ORTMODULE_VARIABLES:
        sources.append(_ORTMODULE_VARIABLES[name])
    for variable, read in sources:
        if text := words.variable(variable):
            return read(text, variable)
    return default


@functools.cache
def _warn_once_of(variable: str) -> None:
    nearest = difflib.get_close_matches(variable, _HONOURED, 1, 0.6 if variable.startswith("ORT_STRATEGY_") else 0.9)
    hint = "".join(f" Did you mean {name}?" for name in nearest)
    warnings.warn(f"{variable} has no effect in ort-strategy.{hint}", ORTWarning, stacklevel=4)


@dataclass(frozen=True)
class Options:
    """How a model is captured and run. A field that is not given comes from `ORT_STRATEGY_<FIELD>`.

    Attributes:
        skip_check: Checks to waive on every call.
        strict: Raise `UnsupportedError` where an operator would fall back to torch.
        capture: Whether a Lightning strategy captures calls of modules, or all of `training_step`.
        exclude: Submodules to leave in torch, by name or by a pattern such as `layers.*.router`.
        torch_rng: Draw dropout masks with torch, so that they are eager's very masks.
        memory_budget: The share of activations to keep. The rest is recomputed in backward.
        save_onnx: A folder or a `.zip` file to write the graphs to.
        cache_dir: Where compiled graphs are kept between processes.
        save_ir: A folder or a `.zip` file to write the compiler's graphs to, as text, after each pass.
        cuda_graphs: Record each session on a GPU as a CUDA graph, and replay it. It pays where launches take the time.
    """

    skip_check: SkipCheck = field(default_factory=lambda: _from_environment("skip_check", SkipCheck.NONE))
    strict: bool = field(default_factory=lambda: _from_environment("strict", False))
    capture: Literal["modules", "step"] = field(default_factory=lambda: _from_environment("capture", "modules"))
    exclude: tuple[str, ...] = field(default_factory=lambda: _from_environment("exclude", ()))
    torch_rng: bool = field(default_factory=lambda: _from_environment("torch_rng", False))
    memory_budget: float = field(default_factory=lambda: _from_environment("memory_budget", 1.0))
    save_onnx: Path | None = field(default_factory=lambda: _from_environment("save_onnx", None))
    cache_dir: Path | None = field(default_factory=lambda: _from_environment("cache_dir", None))
    save_ir: Path | None = field(default_factory=lambda: _from_environment("save_ir", None))
    cuda_graphs: bool = field(default_factory=lambda: _from_environment("cuda_graphs", False))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update({"save_ir": None, "cuda_graphs": False} | state)

    def __post_init__(self) -> None:
        for name, read in _READERS.items():
            object.__setattr__(self, name, read(getattr(self, name), name))
        policy = "ORTMODULE_FALLBACK_POLICY"
        if "FORCE_TORCH_FORWARD" in _fallback_policy(words.variable(policy), policy):
            object.__setattr__(self, "exclude", (EVERYTHING,))
        for variable in os.environ:
            if (
                variable.startswith(("ORTMODULE_", "ORT_STRATEGY_"))
                and variable not in _HONOURED
                and words.variable(variable)
            ):
                _warn_once_of(variable)


def as_options(options: Options | Mapping[str, Any] | None) -> Options:
    """`options` itself, or the `Options` that a mapping of fields, such as one from a YAML file, stands for."""
    if isinstance(options, Options):
        return options
    if options is None:
        return Options()
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be an Options or a dict of its fields, not a {type(options).__name__}.")
    names = {option.name: option.name for option in fields(Options)}
    return Options(**{words.choose(key, names, "options"): value for key, value in options.items()})
