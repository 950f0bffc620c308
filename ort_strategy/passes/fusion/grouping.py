"""Gathers fusible nodes into groups, each of which becomes one kernel call, in a single walk over the graph.

A clock ticks along the walk. A group can run at any time after its last input from memory is ready, and no later than
something outside first needs one of its values. Groups merge if those spans overlap, which rules out cycles.
"""

import itertools
import math
from dataclasses import dataclass, field

from ort_strategy.ir import REDUCTIONS, SOURCES, VIEWS, Graph, Node, Prim, Size, Value, layout_of, same_size, values_in
from ort_strategy.passes.fusion.rows import Access, Read, is_fusible, reads_of, rows_of, sums_across_rows

_MOST_NODES = 128  # Beyond this, a kernel streams more tensors at once than the caches follow.
_SHORT_ROW = 8192


@dataclass(eq=False)
class Group:
    rows: Size | None
    """How its values are cut, or None while any cut will do."""
    ready: float
    """When its last input is in memory."""
    needed: float = math.inf
    """When the first of its values is read from memory."""
    members: list[tuple[int, Node]] = field(default_factory=list)
    """Its nodes, each with the time of its visit."""
    concat_depth: int = 0

    @property
    def nodes(self) -> list[Node]:
        return [node for _, node in sorted(self.members)]

    @property
    def time(self) -> float:
        """When it runs: where its last node stood, unless that is too late."""
        return min(self.needed, max(self.members)[0])


def group_nodes(graph: Graph, deepest_concat: float) -> list[Group | Node]:
    """Groups and unfused nodes, in an order that they can run in. Views and sources are left out."""
    walk = _Walk(deepest_concat)
    for node in graph.nodes:
        if is_fusible(node):
            walk.fuse(node)
        elif node.op not in VIEWS and node.op not in SOURCES:
            walk.keep(node)
    steps: list[tuple[float, Group | Node]] = [(group.time, group) for group in dict.fromkeys(walk.group_of.values())]
    steps += walk.kept
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]


class _Walk:
    def __init__(self, deepest_concat: float) -> None:
        self._deepest_concat = deepest_concat
        self.group_of: dict[Value, Group] = {}
        self.kept: list[tuple[float, Node]] = []
        self._clock = itertools.count(1)
        self._made_at: dict[Value, int] = {}
        self._last_reader: dict[Value, Value] = {}
        self._sizes_known_at = 0

    def keep(self, node: Node) -> None:
        for value in node.inputs:
            self._read_from_memory(layout_of(value).base)
        now = next(self._clock)
        self.kept.append((now, node))
        self._made_at.update(dict.fromkeys(values_in(node.outputs), now))
        if node.binds:
            self._sizes_known_at = now

    def fuse(self, node: Node) -> None:
        group = Group(rows_of(node), self._sizes_known_at)
        reads = reads_of(node)
        by_producer: dict[Group, list[Read]] = {}
        for read in reads:
            base = read.layout.base
            if (
                base in self.group_of
                and base.node
                and read.access is not Access.OTHER
                and not sums_across_rows(base.node)
            ):
                by_producer.setdefault(self.group_of[base], []).append(read)
            else:
                group.ready = max(group.ready, self._read_from_memory(base))

        # Latest first: then a producer that cannot join runs before those that did.
        for producer in sorted(by_producer, key=lambda producer: -producer.needed):
            is_too_deep = node.op is Prim.CONCAT and producer.concat_depth >= self._deepest_concat
            if is_too_deep or not self._absorb(group, producer, by_producer[producer]):
                group.ready = max(group.ready, self._close(producer))
        group.concat_depth += node.op is Prim.CONCAT
        for read in reads:
            if read.access is Access.WHOLE:
                self._share_load(group, node, read.layout.base)
        group.members.append((next(self._clock), node))
        self.group_of[node.output] = group

    def _share_load(self, group: Group, node: Node, base: Value) -> None:
        """Reductions of one tensor, like the gradients of a gain and a bias, read it together."""
        sibling = self.group_of.get(self._last_reader.get(base, base))
        self._last_reader[base] = node.output
        if sibling is None or sibling is group:
            return
        if node.op in REDUCTIONS or (sibling.rows is not None and sibling.needed == math.inf):
            self._absorb(group, sibling, [])

    def _absorb(self, group: Group, other: Group, reads: list[Read]) -> bool:
        """Move the nodes of `other` into `group` if they can run together, with `reads` passed in registers."""
        cuts = [rows for rows in (group.rows, other.rows) if rows is not None]
        # Long rows leave the cache and share out badly among threads, so only a reduction or a concat may impose them.
        if not cuts and not all(read.width is None or _is_short(read.width) for read in reads):
            return False
        cuts += [read.rows for read in reads if read.rows is not None]
        ready, needed = max(group.ready, other.ready), min(group.needed, other.needed)
        if ready >= needed or len(group.members) + len(other.members) >= _MOST_NODES:
            return False
        if not all(same_size(rows, cuts[0]) for rows in cuts):
            return False
        group.rows, group.ready, group.needed = cuts[0] if cuts else None, ready, needed
        group.members += other.members
        group.concat_depth = max(group.concat_depth, other.concat_depth)
        self.group_of.update((node.output, group) for _, node in other.members)
        return True

    def _read_from_memory(self, base: Value) -> float:
        """The time by which `base` is there."""
        return self._close(self.group_of[base]) if base in self.group_of else self._made_at.get(base, 0)

    def _close(self, group: Group) -> float:
        group.needed = min(group.needed, next(self._clock))
        return group.needed


def _is_short(width: Size) -> bool:
    return isinstance(width, int) and width <= _SHORT_ROW
