"""How a row program is spread over threads for one call's sizes, and the little of that which its source depends on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import sympy

from ort_strategy.backends.cuda.program import RowProgram
from ort_strategy.ir import HALF_DTYPES, Size

WARP = 32
_THREADS = 256
_MOST_THREADS = 1024
_MOST_GRID_ROWS = 65535
# A kernel that sums across rows leaves a part for each row of its grid, so that grid only just fills the GPU.
_SUMMING_BLOCKS_PER_MULTIPROCESSOR = 4
_SUMMING_ROW_THREADS = 64
_ROWS_OF_A_SUMMING_THREAD = 8
_LAST_SUM = 8, 64  # The block that adds up such parts.
_LARGEST_NARROW_COUNT = 2**31 - 2**27  # An index may pass the count by the size of a grid.


@dataclass(frozen=True)
class Variant:
    """Sizes are arguments of a kernel, so one variant serves all the calls that agree in these."""

    most_lanes: int
    alignments: tuple[tuple[sympy.Expr, int], ...]
    """What `_alignment` gives for each symbolic width, offset and stride."""
    most_threads: int = _THREADS
    is_wide: bool = False
    """Whether indices need 64 bits."""
    loops_over_columns: bool = False
    """Whether a row that is reduced has more columns than a block's threads take at once."""

    def lanes(self, width: Size) -> int:
        return min(self._alignment_of(width) or 1, self.most_lanes)

    def divides(self, lanes: int, size: Size) -> bool:
        return self._alignment_of(size) % lanes == 0

    def is_zero(self, size: Size) -> bool:
        return self._alignment_of(size) == 0

    def _alignment_of(self, size: Size) -> int:
        return _alignment(size) if isinstance(size, int) else dict(self.alignments)[size]


@dataclass(frozen=True)
class Geometry:
    """x goes along a row, and y down the rows."""

    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]


def geometry_of(
    program: RowProgram, value_of: Callable[[Size], int], multiprocessors: int, *, is_last_sum: bool = False
) -> Geometry:
    """`is_last_sum` asks for a single row of blocks, whose sums are then complete."""
    most_lanes = 8 if any(x.dtype in HALF_DTYPES for x in (*program.inputs, *program.outputs)) else 4
    alignments = tuple((size, _alignment(value_of(size))) for size in _symbolic_sizes(program))
    lanes, rows = Variant(most_lanes, alignments).lanes, value_of(program.rows)
    vectors = max(1, *(value_of(sink.width) // lanes(sink.width) for sink in program.sinks))

    if is_last_sum:
        x = min(vectors, _LAST_SUM[0])
        y = min(_LAST_SUM[0] * _LAST_SUM[1] // x, max(rows, 1))
    elif program.reduces_rows:
        x = min(_MOST_THREADS, _ceil_div(vectors, WARP) * WARP) if vectors > WARP else _power_of_two(vectors)
        # Rows that share a block wait for each other, which pays only if they also share its sums.
        y = max(1, _THREADS // x) if x <= WARP or program.sums else 1
    else:
        most = _SUMMING_ROW_THREADS if program.sums and rows > 1 else _THREADS
        x = _ceil_div(vectors, _ceil_div(vectors, most))
        y = max(1, min(_THREADS // x, rows))

    columns = 1 if program.reduces_rows else _ceil_div(vectors, x)
    lines = min(_ceil_div(rows, y), _MOST_GRID_ROWS)
    if program.sums:
        lines = lines if program.reduces_rows else _ceil_div(lines, _ROWS_OF_A_SUMMING_THREAD)
        lines = 1 if is_last_sum else min(lines, _SUMMING_BLOCKS_PER_MULTIPROCESSOR * multiprocessors // columns)

    counts = [rows * value_of(each.width) for each in program.instructions] + [
        value_of(x.shape[0]) for x in program.inputs
    ]
    is_wide = max(counts) > _LARGEST_NARROW_COUNT
    most_threads = max(_THREADS, _power_of_two(x * y))
    variant = Variant(most_lanes, alignments, most_threads, is_wide, program.reduces_rows and vectors > x)
    return Geometry(variant, (columns, max(lines, 1)), (x, y))


@functools.lru_cache(maxsize=4096)
def _symbolic_sizes(program: RowProgram) -> list[sympy.Expr]:
    sizes = [
        size
        for each in program.instructions
        for size in (each.width, each.offset, *(n for n, _ in each.runs[-1:]), *(step for _, step in each.runs))
    ]
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]


def _alignment(size: int) -> int:
    """Pairs are left out: they gain little, and would be one more variant to compile when a length changes."""
    return size and next(lanes for lanes in (8, 4, 1) if size % lanes == 0)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
