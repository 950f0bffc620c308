"""Reading the graph that autograd records."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


def nodes_from(nodes: Iterable[Any]) -> Iterator[Any]:
    """They, and all that backward reaches from them."""
    seen, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def results_of(node: Any) -> Sequence[Any]:
    """The metadata of what its forward gave."""
    return node._input_metadata
