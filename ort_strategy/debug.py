"""ORTModule's debugging settings."""

import contextlib
import enum
import logging
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from ort_strategy import words
from ort_strategy.errors import ORTWarning

logger = logging.getLogger("ort_strategy")

_LEVEL_VARIABLE = "ORTMODULE_LOG_LEVEL"


class LogLevel(enum.IntEnum):
    """How much is said. `INFO` adds a line for each export, `DEVINFO` its graph, and `ERROR` silences warnings."""

    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


@dataclass(frozen=True)
class DebugOptions:
    """What an `ORTModule` says and saves.

    Attributes:
        log_level: `ORTMODULE_LOG_LEVEL` overrides it.
        save_onnx: Write the graphs to `Options.save_onnx`, or to the working directory if that is unset.
        onnx_prefix: The start of the files' names.
    """

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.log_level, str):
            object.__setattr__(self, "log_level", words.choose(self.log_level, LogLevel.__members__, "log_level"))
        for name, kind in (("log_level", LogLevel), ("save_onnx", bool), ("onnx_prefix", str)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {getattr(self, name)!r}.")
        if level := words.variable(_LEVEL_VARIABLE):
            object.__setattr__(self, "log_level", words.choose(level, LogLevel.__members__, _LEVEL_VARIABLE))
        if any(separator in self.onnx_prefix for separator in "/\\"):
            raise ValueError(f"onnx_prefix starts a file's name and cannot hold a folder: {self.onnx_prefix!r}.")


def say(debug: DebugOptions, level: LogLevel, message: object) -> None:
    """Print `message` if `debug` asks for that level. Otherwise leave it to the user's logging configuration."""
    if debug.log_level <= level:
        print(f"ort-strategy: {message}", file=sys.stderr)
    else:
        logger.log(logging.INFO if level is LogLevel.INFO else logging.DEBUG, "%s", message)


@contextlib.contextmanager
def warnings_as_set_by(debug: DebugOptions) -> Iterator[None]:
    if debug.log_level <= LogLevel.WARNING:
        yield
        return
    with warnings.catch_warnings(action="ignore", category=ORTWarning):
        yield
