"""Writes the tables of operators.md from the registry of symbolics: `python docs/generate_operators.py`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ort_strategy.ops import kept, registry

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest of this page is written by generate_operators.py. -->"


def _table(title: str, heading: str, rows: dict[str, Iterable[Any]]) -> str:
    lines = [f"## {title}", "", f"| {heading} | ATen operators |", "|---|---|"]
    for label, ops in rows.items():
        names = sorted({op.overloadpacket.__name__ for op in ops}, key=lambda name: (name.lstrip("_"), name))
        lines.append(f"| {label} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join(lines)


def page() -> str:
    families = defaultdict(list)
    for op, symbolic in registry.built_in.items():
        module = getattr(symbolic, "func", symbolic).__module__
        if op.namespace == "aten" and module != registry.__name__:
            families[module.rpartition(".")[2].replace("_", " ")].append(op)
    tables = [
        _table("Operators with a symbolic", "Family", dict(sorted(families.items()))),
        _table("Operators kept in torch", "Reason", dict(kept.KEPT_IN_TORCH)),
    ]
    return "\n\n".join([PAGE.read_text().partition(MARKER)[0] + MARKER, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
