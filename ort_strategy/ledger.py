"""The running record of what was exported and what ran, from which reports are made."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from torch.utils.weak import WeakIdKeyDictionary


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in torch."""

    op: str
    reason: str
    source: str
    deliberate: bool = False
    """Whether torch is the right place for it, so that it neither warns nor raises under `strict`."""


@dataclass(frozen=True)
class Remark:
    """Something that happened at a place in the user's code, such as a graph break."""

    reason: str
    source: str


@dataclass(eq=False)
class Export:
    """One captured graph. Its counts grow when its backward is compiled."""

    cause: str = "first call"
    seconds: float = 0.0
    cached: bool = False
    ort_nodes: int = 0
    torch_nodes: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)
    region: str = ""
    """The module or function that was captured."""
    name: str = "graph"
    """How the names of its saved files start. No two exports of a process share one."""


@dataclass(eq=False)
class Ledger:
    """The record of one model, or of the whole process."""

    parent: "Ledger | None" = None
    exports: list[Export] = field(default_factory=list)
    ort_calls: int = 0
    graph_breaks: list[Remark] = field(default_factory=list)
    limits_reached: list[Remark] = field(default_factory=list)
    left_in_torch: list[Fallback] = field(default_factory=list)
    """Whole calls that never became a graph."""

    def count_ort_calls(self, calls: int) -> None:
        ledger: Ledger | None = self
        while ledger is not None:
            ledger.ort_calls += calls
            ledger = ledger.parent

    def add_export(self, export: Export) -> None:
        for ledger in self._lineage():
            _add(ledger.exports, export)

    def add_graph_break(self, remark: Remark) -> None:
        for ledger in self._lineage():
            _add(ledger.graph_breaks, remark)

    def add_limit_reached(self, remark: Remark) -> None:
        for ledger in self._lineage():
            _add(ledger.limits_reached, remark)

    def add_left_in_torch(self, fallback: Fallback) -> None:
        for ledger in self._lineage():
            _add(ledger.left_in_torch, fallback)

    def _lineage(self) -> list["Ledger"]:
        return [self] if self.parent is None else [self, *self.parent._lineage()]


def _add(entries: list, entry: object) -> None:
    if entry not in entries:
        entries.append(entry)


PROCESS = Ledger()

active_ledger: ContextVar[Ledger] = ContextVar("active_ledger", default=PROCESS)
"""The ledger charged for a forward that starts now, and later for its backward."""

# Kept beside their owners, not on them, so that pickles and copies of a model carry nothing of ours.
_LEDGERS = WeakIdKeyDictionary()
_ENCLOSING_LEDGERS = WeakIdKeyDictionary()


def ledger_of(owner: object) -> Ledger:
    """The ledger of a module or a parameter, opened on first use. `report` finds it from any module above."""
    ledger: Ledger = _LEDGERS.get(owner) or _LEDGERS.setdefault(owner, Ledger(PROCESS))
    return ledger


def find_ledger(owner: object) -> Ledger | None:
    ledger: Ledger | None = _LEDGERS.get(owner)
    return ledger


def note_part_of(module: object, ledger: Ledger) -> None:
    """Note that calls of `module` are charged to the ledger of a larger model."""
    _ENCLOSING_LEDGERS[module] = ledger


def find_enclosing_ledger(module: object) -> Ledger | None:
    ledger: Ledger | None = _ENCLOSING_LEDGERS.get(module)
    return ledger
