"""Writes a row program as a CUDA kernel. rows.cuh has the functions that it calls.

A thread takes a few neighbouring columns, its lanes, of one row after another. Each instruction is written where a sink
first needs it, at the columns that are needed, so slices and concatenations are only arithmetic on a column's number.
"""

import contextlib
import functools
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from ort_strategy.backends.cuda.program import ROW_REDUCTIONS, Instruction, RowProgram
from ort_strategy.backends.cuda.variant import Variant
from ort_strategy.ir import Size, numel, same_size

KERNEL_NAME = "rows"

_TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_POINTWISE = {
    **{name: name + "f({})" for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor")},
    **{name: f"{{}} {sign} {{}}" for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()},
    **{name: f"float({{}} {sign} {{}})" for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}.items()},
    "neg": "-{}",
    "abs": "fabsf({})",
    "sigmoid": "1.0f / (1.0f + expf(-{}))",
    "round_to_bfloat16": "float(BFloat16({}))",
    "round_to_float16": "float(Float16({}))",
    "fma": "fmaf({}, {}, {})",
    "pow": "powf({}, {})",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "where": "{} != 0.0f ? {} : {}",
}
_REDUCTIONS = {"row_sum": "Sum", "row_max": "Max"}


@dataclass(frozen=True)
class Source:
    """The kernel takes the program's inputs, its outputs, the `sizes` as int64, and the `numbers` as double."""

    text: str
    sizes: tuple[sympy.Expr, ...]
    numbers: tuple[sympy.Basic, ...]


@functools.lru_cache(maxsize=4096)
def source_of(program: RowProgram, variant: Variant) -> Source:
    """A sum across rows leaves a part for each block, which another kernel adds up. `launch.py` has their shapes."""
    return _Writer(program, variant).finish()


@dataclass(frozen=True)
class _Columns:
    """`lanes` neighbouring columns of the current row."""

    first: str
    lanes: int
    is_aligned: bool = True
    """Whether the first is a multiple of `lanes`."""


_ANY_COLUMN = _Columns("0", 1)


@dataclass(frozen=True)
class _Variable:
    name: str
    lanes: int


class _Writer:
    def __init__(self, program: RowProgram, variant: Variant) -> None:
        self._program, self._variant = program, variant
        self._sizes: dict[sympy.Expr, str] = {}
        self._numbers: dict[sympy.Basic, str] = {}
        self._names = (f"v{number}" for number in itertools.count())
        self._known: ChainMap[tuple[int, _Columns], _Variable] = ChainMap()
        self._before: dict[str, None] = {}
        self._lines: list[str] = []
        self._after: list[str] = []
        self._depth = 1

    def finish(self) -> Source:
        self._rows()
        program = self._program
        parameters = [
            *(f"const {_TYPES[x.dtype]}* __restrict__ in{position}" for position, x in enumerate(program.inputs)),
            *(f"{_TYPES[x.dtype]}* __restrict__ out{position}" for position, x in enumerate(program.outputs)),
            *(f"long long given_{name}" for name in self._sizes.values()),
            *(f"double {name}" for name in self._numbers.values()),
        ]
        before = [
            f"using Index = {'unsigned long long' if self._variant.is_wide else 'unsigned'};",
            *(f"const Index {name} = given_{name};" for name in self._sizes.values()),
            "const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;",
            *self._before,
        ]
        head = f'extern "C" __global__ void __launch_bounds__({self._variant.most_threads}) {KERNEL_NAME}('
        lines = [f"{head}\n    {', '.join(parameters)}) {{", *(f"  {line}" for line in before), *self._lines]
        text = "\n".join([*lines, *(f"  {line}" for line in self._after), "}\n"])
        return Source(text, tuple(self._sizes), tuple(self._numbers))

    def _rows(self) -> None:
        rows, step = self._size(self._program.rows), "Index(gridDim.y) * blockDim.y"
        if self._program.reduces_rows:
            # The threads of a block meet in every reduction. So those with no row repeat the last, and write nothing.
            loop = f"for (Index top = Index(blockIdx.y) * blockDim.y; top < {rows}; top += {step})"
        else:
            self._say(f"#pragma unroll {4 if self._program.sums else 1}")
            loop = f"for (Index row = Index(blockIdx.y) * blockDim.y + threadIdx.y; row < {rows}; row += {step})"
        with self._block(loop):
            if self._program.reduces_rows:
                self._say(f"const bool has_row = top + threadIdx.y < {rows};")
                self._say(f"const Index row = has_row ? top + threadIdx.y : {rows} - 1;")
            for width, lines in self._sweeps():
                self._sweep(width, lines)

    def _sweeps(self) -> Iterator[tuple[Size, list[int]]]:
        """The sinks that can go over a row together: those of one width that wait for the same reductions."""
        stages: list[int] = []
        sweeps: defaultdict[tuple[int, Size], list[int]] = defaultdict(list)
        for line, each in enumerate(self._program.instructions):
            stage = max((stages[operand] for operand in each.operands), default=0)
            stages.append(stage + (each.name in ROW_REDUCTIONS))
            if each in self._program.sinks:
                sweeps[stage, each.width].append(line)
        return ((width, sweeps[stage, width]) for stage, width in sorted(sweeps, key=lambda key: key[0]))

    def _sweep(self, width: Size, lines: list[int]) -> None:
        instructions, lanes = self._program.instructions, self._variant.lanes(width)
        reductions = {line: _REDUCTIONS[name] for line in lines if (name := instructions[line].name) in _REDUCTIONS}
        for line, reduction in reductions.items():
            self._say(f"float so_far{line} = {reduction}::identity();")
        if not self._variant.is_zero(width):
            with self._each_column(width, lanes) as (columns, condition):
                for line in lines:
                    x = self._value(instructions[line].operands[0], columns)
                    self._say(condition + self._sink(line, f"spread<{lanes}>({x.name})", columns))
        for line, reduction in reductions.items():
            self._known[line, _ANY_COLUMN] = self._define(f"across_row<{reduction}>(so_far{line})", 1)

    @contextlib.contextmanager
    def _each_column(self, width: Size, lanes: int) -> Iterator[tuple[_Columns, str]]:
        """Gives the columns to compute, and the condition for writing them."""
        first, end = f"thread * {lanes}", self._size(width)
        if self._variant.loops_over_columns:
            self._say("#pragma unroll 4")
            with self._block(f"for (Index column = {first}; column < {end}; column += blockDim.x * {lanes})"):
                yield _Columns("column", lanes), "if (has_row) "
        elif self._program.reduces_rows:
            # With no branch around them, values stay in registers from one sweep to the next.
            name = f"column_of_{end}"
            self._before[f"const Index {name} = {first} < {end} ? {first} : 0;"] = None
            yield _Columns(name, lanes), f"if (has_row && {first} < {end}) "
        else:
            with self._block(f"if ({first} < {end})"):
                yield _Columns(first, lanes), ""

    def _sink(self, line: int, x: str, columns: _Columns) -> str:
        sink, threads = self._program.instructions[line], self._variant.most_threads
        output, width, lanes = f"out{sink.tensor}", self._size(sink.width), columns.lanes
        if sink.name in _REDUCTIONS:
            return f"fold<{_REDUCTIONS[sink.name]}>(so_far{line}, {x});"
        if sink.name == "total":
            self._before[f"float sum{line} = 0.0f;"] = None
            self._after += [
                f"sum{line} = down_block<{threads}>(Floats<1>{{sum{line}}}, 1)[0];",
                f"if (threadIdx.x + threadIdx.y == 0) {output}[blockIdx.y * gridDim.x + blockIdx.x] = sum{line};",
            ]
            return f"fold<Sum>(sum{line}, {x});"
        # A thread that moves along its row has no registers for each column, so there every row is a part of the sum.
        if sink.name == "store" or self._variant.loops_over_columns:
            return f"store({output} + (row * {width} + {columns.first}), {x});"
        first = f"thread * {lanes}"
        self._before[f"Floats<{lanes}> sum{line}{{}};"] = None
        self._after += [
            f"sum{line} = down_block<{threads}>(sum{line}, blockDim.x);",
            f"if (threadIdx.y == 0 && {first} < {width})",
            f"  store({output} + (blockIdx.y * {width} + {first}), sum{line});",
        ]
        return f"accumulate(sum{line}, {x});"

    def _value(self, line: int, columns: _Columns) -> _Variable:
        instruction = self._program.instructions[line]
        if instruction.width == 1 or instruction.name in (*ROW_REDUCTIONS, "constant"):
            columns = _ANY_COLUMN
        if (line, columns) not in self._known:
            self._known[line, columns] = self._compute(instruction, line, columns)
        return self._known[line, columns]

    def _compute(self, instruction: Instruction, line: int, columns: _Columns) -> _Variable:
        match instruction.name:
            case "constant":
                return self._define(f"Floats<1>{{{self._number(instruction.number)}}}", 1)
            case "load":
                return self._load(instruction, line, columns)
            case "dropout_mask":
                self._before[f"const DropoutMask mask{line}(*in{instruction.tensor}, {instruction.number});"] = None
                index = f"row * {self._size(instruction.width)} + {columns.first} + lane"
                return self._each(f"mask{line}.keep(Index({index}))", columns.lanes)
            case "broadcast":
                return self._value(instruction.operands[0], columns)
            case "slice":
                return self._value(instruction.operands[0], self._shifted(columns, "+", [instruction.offset]))
            case "concat":
                return self._concat(instruction, line, columns)
        operands = [self._value(operand, columns) for operand in instruction.operands]
        expression = _POINTWISE[instruction.name].format(*(f"{x.name}[lane]" for x in operands))
        return self._each(expression, max(x.lanes for x in operands))

    def _load(self, load: Instruction, line: int, columns: _Columns) -> _Variable:
        lanes, divides = columns.lanes, functools.partial(self._variant.divides, columns.lanes)
        *outer, (length, stride) = load.runs or [(1, 0)]
        is_regular = columns.is_aligned and divides(load.width) and divides(length)
        is_one_run = not outer or is_regular or same_size(length, load.width)
        if not is_one_run:
            return self._lane_by_lane(line, columns)
        address = f"in{load.tensor} + ({self._position(load, columns.first)})"
        if stride == 0 or lanes == 1:
            return self._define(f"load<1>({address})", 1)
        if stride == 1 and is_regular and divides(load.offset) and all(divides(step) for _, step in outer):
            return self._define(f"load<{lanes}>({address})", lanes)
        return self._define(f"gather<{lanes}>({address}, Index({self._size(stride)}))", lanes)

    def _position(self, load: Instruction, column: str) -> str:
        """Where an element lies in the input. If whole runs make up a row, no division has to find them."""
        runs, terms = load.runs, [self._size(load.offset)]
        cuts = (cut for cut in range(len(runs) + 1) if same_size(numel([n for n, _ in runs[cut:]]), load.width))
        if (cut := next(cuts, None)) is None:
            terms += self._terms(f"(row * {self._size(load.width)} + {column})", runs)
        else:
            terms += [*self._terms("row", runs[:cut]), *self._terms(f"({column})", runs[cut:])]
        return " + ".join(terms)

    def _terms(self, index: str, runs: Sequence[tuple[Size, Size]]) -> Iterator[str]:
        for position, (length, stride) in reversed(list(enumerate(runs))):
            if stride != 0:
                yield f"{index}{f' % {self._size(length)}' if position else ''} * {self._size(stride)}"
            index = f"{index} / {self._size(length)}" if position else index

    def _concat(self, concat: Instruction, line: int, columns: _Columns) -> _Variable:
        result, lanes = _Variable(next(self._names), columns.lanes), columns.lanes
        widths = [self._width_of(operand) for operand in concat.operands]
        self._say(f"Floats<{lanes}> {result.name}{{}};")
        for part, operand in enumerate(concat.operands):
            inside, width = self._shifted(columns, "-", widths[:part]), self._size(widths[part])
            # A column before this part wraps round to a large number.
            condition = f"Index({inside.first}) < {width} && Index({inside.first}) + {lanes} <= {width}"
            with self._block(f"{'else ' * bool(part)}if ({condition})"):
                self._say(f"{result.name} = spread<{lanes}>({self._value(operand, inside).name});")
        if lanes > 1 and not self._shifted(columns, "-", widths).is_aligned:
            with self._block("else"):
                self._say(f"{result.name} = {self._lane_by_lane(line, columns).name};")
        return result

    def _lane_by_lane(self, line: int, columns: _Columns) -> _Variable:
        name = next(self._names)
        with self._block(f"const auto {name} = each<{columns.lanes}>([&](Index {name}_lane)", "});"):
            self._say(f"return {self._value(line, _Columns(f'{columns.first} + {name}_lane', 1)).name}[0];")
        return _Variable(name, columns.lanes)

    def _shifted(self, columns: _Columns, sign: str, steps: Sequence[Size]) -> _Columns:
        is_aligned = columns.is_aligned and all(self._variant.divides(columns.lanes, step) for step in steps)
        first = "".join([columns.first, *(f" {sign} {self._size(step)}" for step in steps if step != 0)])
        return replace(columns, first=first, is_aligned=is_aligned)

    def _width_of(self, line: int) -> Size:
        instruction = self._program.instructions[line]
        return 1 if instruction.name in ROW_REDUCTIONS else instruction.width

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"{size}{'ull' if self._variant.is_wide else 'u'}"
        return self._sizes.setdefault(size, f"n{len(self._sizes)}")

    def _number(self, number: str | sympy.Basic) -> str:
        if isinstance(number, str):
            return number
        return f"float({self._numbers.setdefault(number, f'x{len(self._numbers)}')})"

    def _each(self, expression: str, lanes: int) -> _Variable:
        return self._define(f"each<{lanes}>([&](int lane) {{ return {expression}; }})", lanes)

    def _define(self, expression: str, lanes: int) -> _Variable:
        variable = _Variable(next(self._names), lanes)
        self._say(f"const auto {variable.name} = {expression};")
        return variable

    def _say(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    @contextlib.contextmanager
    def _block(self, head: str, end: str = "}") -> Iterator[None]:
        self._say(f"{head} {{")
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents
        self._say(end)
