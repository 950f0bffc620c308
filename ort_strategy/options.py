"""The settings a user can change."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


class SkipCheck(enum.Flag):
    """Checks made on every call that a user may waive."""

    NONE = 0
    DEVICE = enum.auto()
    BUILD_GRADIENT = enum.auto()
    EXECUTION_AGENT = enum.auto()


@dataclass(frozen=True)
class Options:
    """How a model is captured and run."""

    skip_check: SkipCheck = SkipCheck.NONE
    strict: bool = False
    capture: Literal["modules", "step"] = "modules"
    exclude: tuple[str, ...] = ()
    torch_rng: bool = False
    memory_budget: float = 1.0
    save_onnx: Path | None = None
    cache_dir: Path | None = None
