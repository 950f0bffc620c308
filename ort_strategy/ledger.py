"""The running record of what was exported and what ran, from which reports are made."""

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in torch."""

    op: str
    reason: str
    source: str
    deliberate: bool = False
    """Whether torch is the right place for it, so that it neither warns nor raises under `strict`."""


@dataclass(eq=False)
class Export:
    """One captured graph. Its counts grow when its backward is compiled."""

    cause: str = "first call"
    seconds: float = 0.0
    cached: bool = False
    ort_nodes: int = 0
    torch_nodes: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)


@dataclass(eq=False)
class Ledger:
    """The record of one model, or of the whole process."""

    parent: "Ledger | None" = None
    exports: list[Export] = field(default_factory=list)
    ort_calls: int = 0

    def count_ort_calls(self, calls: int) -> None:
        self.ort_calls += calls
        if self.parent is not None:
            self.parent.count_ort_calls(calls)


PROCESS = Ledger()

active_ledger: ContextVar[Ledger] = ContextVar("active_ledger", default=PROCESS)
"""The ledger charged for a forward that starts now, and later for its backward."""
