"""Translates a group into the kernel's instructions, which csrc/cpu/rows/row_program.h describes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import sympy
import torch

from ort_strategy.ir import POINTWISE, Node, Origin, Prim, Shape, Size, Value, numel
from ort_strategy.passes.fusion.grouping import Group
from ort_strategy.passes.fusion.rows import Access, Read, is_fusible, reads_of, sums_across_rows

_SUFFIXES = {torch.bool: "bool", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_RENAMED = {Prim.AND: "mul", Prim.OR: "maximum", Prim.SUM: "row_sum", Prim.MAX: "row_max"}
_CHEAP = {Prim.CAST, Prim.ROUND, Prim.NEG, Prim.NOT, Prim.ADD, Prim.SUB, Prim.MUL, Prim.EQ, Prim.LT, Prim.LE}
_MOST_RECOMPUTED = 4


@dataclass(frozen=True, eq=False)
class Term:
    """An instruction, and the value that it gives."""

    name: str
    operands: tuple["Term", ...] = ()
    sizes: tuple[Size, ...] = ()
    constant: float | None = None
    tensor: Value | None = None
    layout: tuple[Size, ...] | None = None
    """The offset, sizes and strides of the part of `tensor` that it reads, unless that is all of it."""


@dataclass(frozen=True)
class Kernel:
    rows: Size
    terms: list[Term]
    """In the order of execution."""
    results: list[Value]
    origin: Origin


def translate(group: Group, results: Mapping[Value, Value]) -> Kernel:
    """The kernel that writes each key of `results` to memory as its value. Whatever they do not need is left out."""
    translator = _Translator(group)
    ordered: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in ordered:
            for operand in term.operands:
                visit(operand)
            ordered[term] = None

    for value, written in results.items():
        visit(translator.output(value, written.type.shape))
    origin = _node_of([*results][-1]).origin
    return Kernel(1 if group.rows is None else group.rows, list(ordered), list(results.values()), origin)


@dataclass(frozen=True)
class _Operand:
    term: Term
    narrow: bool = False
    """Whether the term has one column, which stands for all the columns of the tensor."""

    def widened(self, count: Size) -> Term:
        return Term("broadcast", (self.term,), (count,)) if self.narrow else self.term


class _Translator:
    def __init__(self, group: Group) -> None:
        self._members = {node.output for node in group.nodes}
        self._values: dict[Value, _Operand] = {}
        self._loads: dict[Hashable, Term] = {}

    def output(self, value: Value, shape: Shape) -> Term:
        node, suffix = _node_of(value), _SUFFIXES.get(value.type.dtype)
        if sums_across_rows(node):
            return Term("column_sum", self._wide_operands(node), shape)
        term = self._value(value).widened(numel(shape))
        if term.name == f"round_to_{suffix}":
            term = term.operands[0]  # The store rounds.
        return Term(f"store_{suffix}" if suffix else "store", (term,), shape)

    def _value(self, value: Value) -> _Operand:
        if value not in self._values:
            self._values[value] = self._compute(_node_of(value))
        return self._values[value]

    def _compute(self, node: Node) -> _Operand:
        if node.op is Prim.DROPOUT_MASK:
            count = numel(node.output.type.shape)
            return _Operand(Term("dropout_mask", (), (count,), float(node.kwargs["p"]), node.args[0]))
        if node.op not in POINTWISE:
            return _Operand(Term(_name_of(node), self._wide_operands(node)))
        operands = [self._read(read) for read in reads_of(node)]
        return _Operand(_pointwise(node, *(x.term for x in operands)), all(x.narrow for x in operands))

    def _wide_operands(self, node: Node) -> tuple[Term, ...]:
        return tuple(self._read(read).widened(numel(read.layout.shape)) for read in reads_of(node))

    def _read(self, read: Read) -> _Operand:
        layout, base = read.layout, read.layout.base
        if (number := _number(base)) is not None:
            return _Operand(Term("constant", constant=number), narrow=True)
        if read.access is Access.WHOLE and (base in self._members or _is_cheap(base)):
            return self._value(base)
        if base not in self._members:
            return _Operand(self._load(read))
        whole = self._value(base)
        if read.access is Access.REPEAT or whole.narrow:
            return _Operand(whole.term, narrow=True)
        columns = numel([length for length, _ in layout.runs()[1:]])
        return _Operand(Term("slice", (whole.term,), (layout.offset, columns)))

    def _load(self, read: Read) -> Term:
        """Symbolic layouts are fed on every call, so equal ones are put in the same words."""
        base, runs = read.layout.base, read.layout.runs()
        layout = (read.layout.offset, *(length for length, _ in runs), *(stride for _, stride in runs))
        load = (
            Term("load", tensor=base) if read.access is Access.WHOLE else Term("load_view", tensor=base, layout=layout)
        )
        return self._loads.setdefault((base, load.layout), load)


def _pointwise(node: Node, x: Term, *others: Term) -> Term:
    """Registers hold float32 alone. A boolean is 0 or 1, and a half is the float32 of the same value."""
    dtype, zero = node.kwargs.get("to", node.output.type.dtype), Term("constant", constant=0.0)
    match node.op:
        case Prim.CAST if dtype == torch.bool:
            return Term("ne", (x, zero))
        case Prim.CAST | Prim.ROUND if dtype != torch.float32:
            name = f"round_to_{_SUFFIXES[dtype]}"
            return x if x.name == name else Term(name, (x,))
        case Prim.CAST | Prim.COPY:
            return x
        case Prim.NOT:
            return Term("eq", (x, zero))
        case Prim.ISNAN:
            return Term("ne", (x, x))
    return Term(_name_of(node), (x, *others))


def _is_cheap(value: Value, budget: int = _MOST_RECOMPUTED) -> bool:
    """Whether computing `value` again reads no more memory than loading it would. That saves storing it."""
    node = value.node
    if node is None or not is_fusible(node) or budget == 0:
        return False
    if node.op not in _CHEAP:
        return node.op is Prim.DROPOUT_MASK
    large = [read for read in reads_of(node) if all(stride != 0 for _, stride in read.layout.runs())]
    if not all(read.access is Access.WHOLE for read in large):
        return False
    bases = {read.layout.base for read in large}
    return len(bases) <= 1 and all(not x.node or not is_fusible(x.node) or _is_cheap(x, budget - 1) for x in bases)


def _number(value: Value) -> float | None:
    """The number that `value` is, if it is known now."""
    if value.op is not Prim.SCALAR or value.type.dtype not in (torch.float32, torch.bool):
        return None
    number = _node_of(value).kwargs["value"]
    if isinstance(number, sympy.Basic):
        return None
    return float(bool(number) if value.type.dtype == torch.bool else number)


def _name_of(node: Node) -> str:
    return _RENAMED.get(node.op) or str(node.op)


def _node_of(value: Value) -> Node:
    assert value.node is not None
    return value.node
