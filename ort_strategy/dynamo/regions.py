"""Counting the exports of a piece of code, and stopping them when they keep coming."""

import threading
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from ort_strategy.diagnostics.statistics import Remark
from ort_strategy.dynamo.causes import Cause
from ort_strategy.dynamo.entry_frames import innermost_call, is_entry, name_of, target_of
from ort_strategy.errors import ORTWarning
from ort_strategy.torch_compat.modules import HookTable
from ort_strategy.torch_compat.private import (
    TORCH_DYNAMO_RESUME_IN_PREFIX,
    DynamoFrameType,
    dynamo_config,
)

WARN_AT = 4
"""The export at which one attribute or input has caused suspiciously many."""

ALL_CAUSES_FACTOR = 8
"""All causes together get this many times the limit of one. Unfreezing layer after layer has a new cause each time."""


@dataclass(eq=False)
class Region:
    """One function, as run for one module, either with gradients or without."""

    name: str
    source: str
    call: str = ""
    """The innermost module, or captured function, that it runs for."""
    conversions: list[object] = field(default_factory=list)
    """Dynamo's identifier of each."""
    informed_threads: set[int] = field(default_factory=set)
    """Those that have looked for a graph since the latest conversion."""
    has_graph: bool = False
    warned: bool = False
    _subjects: Counter[str] = field(default_factory=Counter)
    _hooks_when_stopped: list[tuple[weakref.ref[HookTable], int]] | None = None

    def learn_of_latest_graph(self) -> bool:
        """Whether it is news to this thread, whose search for a graph may have come just too early."""
        is_news = bool(self.conversions) and threading.get_ident() not in self.informed_threads
        self.informed_threads.add(threading.get_ident())
        return is_news

    def count(self, cause: Cause) -> None:
        self._subjects[cause.subject] += 1

    def exports_for(self, cause: Cause) -> int:
        """The first export, and those that the subject of `cause` has led to."""
        return 1 + (self._subjects[cause.subject] if cause.subject else 0)

    def is_at_limit(self, cause: Cause) -> bool:
        limit = dynamo_config.recompile_limit
        by_subject = bool(cause.subject) and self.exports_for(cause) >= limit
        return by_subject or len(self.conversions) >= ALL_CAUSES_FACTOR * limit

    def warn(self, cause: Cause) -> None:
        if not self.warned:
            self.warned = True
            place = f" It is read at {cause.source}." if cause.source else ""
            warnings.warn(
                f"{self.name} keeps being exported, because {cause.text}.{place} {_cure(cause)} After "
                f"{dynamo_config.recompile_limit} exports, the code that depends on it runs in torch.",
                ORTWarning,
                stacklevel=1,
            )

    def limit_remark(self, cause: Cause) -> Remark:
        return Remark(f"{self.name}: {cause.text}", cause.source or self.source, _cure(cause))

    def stop(self, hook_tables: list[HookTable]) -> None:
        """Export no more, unless a hook is removed: it may be what could not be traced."""
        self._hooks_when_stopped = [(weakref.ref(table), len(table)) for table in hook_tables]

    def resume(self) -> None:
        self._hooks_when_stopped = None

    @property
    def is_stopped(self) -> bool:
        hooks = self._hooks_when_stopped
        return hooks is not None and all(len(table() or ()) >= length for table, length in hooks)


def _cure(cause: Cause) -> str:
    exclude = "leave the module that depends on it in torch with Options(exclude=...) or ORT_STRATEGY_EXCLUDE."
    if cause.subject.endswith(".requires_grad"):
        return f"Each set of tensors that need a gradient has a graph of its own. If there are many, {exclude}"
    if cause.of_tensor:
        return f"Pad {cause.subject} to a few shapes of one dtype and layout, or {exclude}"
    if cause.subject.startswith("self.") and "[" not in cause.subject and "_hooks" not in cause.subject:
        return (
            f"Keep {cause.subject} in a tensor if it is a number, freeze it with "
            f"Options(skip_check=SkipCheck.BUILD_GRADIENT) or ORT_STRATEGY_SKIP_CHECK=BUILD_GRADIENT, or {exclude}"
        )
    return f"Pass it as a tensor, use it in a function marked with torch.compiler.disable, or {exclude}"


def region_of(frame: DynamoFrameType, owner: nn.Module | None) -> Region:
    code = frame.f_code
    if is_entry(code):
        target = target_of(frame)
        function = type(target).forward if isinstance(target, nn.Module) else target
        name = name_of(target)
        code = getattr(function, "__code__", code)
    elif code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX):
        function, _, line = code.co_name.removeprefix(f"{TORCH_DYNAMO_RESUME_IN_PREFIX}_").rpartition("_at_")
        prefix = f"{type(owner).__name__}." if "self" in frame.f_locals else ""
        name = f"{prefix}{function} from line {line}"
    else:
        name = code.co_qualname.rpartition("<locals>.")[2]
    return Region(name, f"{code.co_filename}:{code.co_firstlineno}", innermost_call(frame))
