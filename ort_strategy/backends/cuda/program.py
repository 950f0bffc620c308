"""A row kernel as plain data, which equal kernels share. csrc/cpu/rows/row_program.h describes the instructions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from ort_strategy.ir import HALF_DTYPES, Prim, Shape, Size, Value, numel
from ort_strategy.ir.types import plain
from ort_strategy.passes.fusion.translation import Kernel, Term

ROW_REDUCTIONS = ("row_sum", "row_max")
SUMS = ("column_sum", "total")
"""Across rows: of each column, and of everything."""


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[int, ...]
    width: Size
    tensor: int = 0
    """Its place among the inputs if it reads one, or among the outputs if it writes one."""
    number: str | sympy.Basic = ""
    """A constant or a probability: as C++ spells it, or else an expression of sizes."""
    offset: Size = 0
    """Of a slice or a load."""
    runs: tuple[tuple[Size, Size], ...] = ()
    """The length and stride of each dimension of what a load reads."""


@dataclass(frozen=True)
class Buffer:
    dtype: torch.dtype
    shape: Shape


@dataclass(frozen=True)
class RowProgram:
    rows: Size
    instructions: tuple[Instruction, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]

    @functools.cached_property
    def sinks(self) -> list[Instruction]:
        """The instructions that go over all the columns of their operand, whose width they have."""
        return [each for each in self.instructions if each.name in ("store", *SUMS, *ROW_REDUCTIONS)]

    @functools.cached_property
    def reduces_rows(self) -> bool:
        return any(each.name in ROW_REDUCTIONS for each in self.sinks)

    @functools.cached_property
    def sums(self) -> list[Instruction]:
        return [each for each in self.sinks if each.name in SUMS]

    def beside(self, other: "RowProgram") -> "RowProgram":
        """One program that does the work of two with the same rows."""

        def moved(each: Instruction) -> Instruction:
            operands = tuple(line + len(self.instructions) for line in each.operands)
            tensors = self.outputs if each.name in ("store", *SUMS) else self.inputs
            return replace(each, operands=operands, tensor=each.tensor + len(tensors))

        instructions = (*self.instructions, *map(moved, other.instructions))
        return RowProgram(self.rows, instructions, self.inputs + other.inputs, self.outputs + other.outputs)

    def __str__(self) -> str:
        steps = (" ".join([each.name, *(f"%{line}" for line in each.operands)]) for each in self.instructions)
        return f"{self.rows} rows: {'; '.join(steps)}"

    __repr__ = __str__


def program_of(kernel: Kernel) -> tuple[RowProgram, list[Value]]:
    """The program, and the values that are its inputs."""
    translation = _Translation(kernel)
    for term in kernel.terms:
        translation.add(term)
    inputs = list(translation.inputs)
    buffers = tuple(Buffer(x.type.dtype, (numel(x.type.shape),)) for x in inputs)
    outputs = tuple(Buffer(x.type.dtype, x.type.shape) for x in kernel.results)
    return RowProgram(kernel.rows, tuple(translation.instructions), buffers, outputs), inputs


def column_sums_of(widths: Sequence[Size], rows: Size) -> RowProgram:
    """The program that sums the rows of one float32 matrix for each width."""
    instructions: list[Instruction] = []
    for position, width in enumerate(widths):
        instructions.append(Instruction("load", (), width, position, runs=((rows * width, 1),)))
        instructions.append(Instruction("column_sum", (len(instructions) - 1,), width, position))
    inputs = tuple(Buffer(torch.float32, (rows * width,)) for width in widths)
    return RowProgram(rows, tuple(instructions), inputs, tuple(Buffer(torch.float32, (width,)) for width in widths))


class _Translation:
    def __init__(self, kernel: Kernel) -> None:
        self._rows = kernel.rows
        self._lines: dict[Term, int] = {}
        self._widths: dict[Term, Size] = {}
        self._outputs = 0
        self.instructions: list[Instruction] = []
        self.inputs: dict[Value, int] = {}

    def add(self, term: Term) -> None:
        instruction = self._instruction(term)
        self._widths[term] = 1 if term.name in ROW_REDUCTIONS else instruction.width
        self._lines[term] = len(self.instructions)
        self.instructions.append(instruction)

    def _instruction(self, term: Term) -> Instruction:
        widths = [self._widths[operand] for operand in term.operands]
        width = next((width for width in widths if width != 1), 1)
        usual = Instruction(term.name, tuple(self._lines[operand] for operand in term.operands), width)
        match term.name:
            case "load" | "load_view":
                return self._load(term)
            case "constant":
                return replace(usual, number=_spelling(term.constant))
            case "dropout_mask":
                seed, p = self._input(term.tensor), _spelling(term.constant)
                return replace(usual, width=self._width_of(term.sizes[0]), tensor=seed, number=p)
            case "broadcast":
                return replace(usual, width=self._width_of(term.sizes[0]))
            case "slice":
                return replace(usual, offset=term.sizes[0], width=term.sizes[1])
            case "concat":
                return replace(usual, width=plain(sum(widths)))
            case "column_sum":
                return replace(usual, name="total" if numel(term.sizes) == 1 else term.name, tensor=self._output())
        return replace(usual, name="store", tensor=self._output()) if term.name.startswith("store") else usual

    def _load(self, term: Term) -> Instruction:
        assert term.tensor is not None
        offset, *view = term.layout or (0, numel(term.tensor.type.shape), 1)
        lengths, strides = view[: len(view) // 2], view[len(view) // 2 :]
        width, source = self._width_of(numel(lengths)), term.tensor.node
        if source is not None and source.op is Prim.SCALAR:
            number, dtype = source.kwargs["value"], term.tensor.type.dtype
            if not isinstance(number, sympy.Basic):
                exact = torch.tensor(number, dtype=torch.float64, device="cpu")
                return Instruction("constant", (), width, number=_spelling(exact.to(dtype).item()))
            if dtype not in (*HALF_DTYPES, torch.bool) and (dtype.is_floating_point or number.is_integer):
                return Instruction("constant", (), width, number=number)
        runs = tuple(zip(lengths, strides, strict=True))
        return Instruction("load", (), width, self._input(term.tensor), offset=offset, runs=runs)

    def _input(self, value: Value | None) -> int:
        assert value is not None
        return self.inputs.setdefault(value, len(self.inputs))

    def _output(self) -> int:
        self._outputs += 1
        return self._outputs - 1

    def _width_of(self, count: Size) -> Size:
        return _quotient(count, self._rows)


@functools.lru_cache(maxsize=1024)
def _quotient(count: Size, rows: Size) -> Size:
    quotient = sympy.sympify(count) / rows
    return plain(quotient if quotient.is_integer else sympy.cancel(quotient))


def _spelling(number: float | None) -> str:
    single = torch.tensor(number, dtype=torch.float64, device="cpu").float()
    if math.isfinite(single):
        return f"{single.item():#.9g}f"
    return f"__uint_as_float({int(single.view(torch.int32)) & 0xFFFFFFFF:#x}u)"
