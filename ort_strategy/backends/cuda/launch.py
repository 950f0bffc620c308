"""What a Launch node does for one call's sizes, as the record that csrc/cuda/launch.cpp describes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from ort_strategy.backends.aten.records import TORCH_DTYPES, bits_of
from ort_strategy.backends.cuda.codegen import source_of
from ort_strategy.backends.cuda.program import RowProgram, column_sums_of
from ort_strategy.backends.cuda.variant import Geometry, geometry_of
from ort_strategy.ir import Size
from ort_strategy.runtime.sizes import Bindings, evaluate

_PARTS = sympy.Symbol("parts", integer=True, nonnegative=True)


@dataclass(frozen=True)
class KernelLaunch:
    source: str
    grid: tuple[int, int]
    block: tuple[int, int]
    tensors: Sequence[int]
    """Positions among the node's inputs and then its buffers."""
    numbers: Sequence[int]


class Launches:
    """The program's kernel, and those that add up the parts of its sums."""

    def __init__(self, program: RowProgram, bindings: Bindings, multiprocessors: int) -> None:
        self._multiprocessors, self._outputs = multiprocessors, len(program.outputs)
        self.inputs = [(x.dtype, evaluate(x.shape[0], bindings)) for x in program.inputs]
        self.buffers = [(x.dtype, [evaluate(size, bindings) for size in x.shape]) for x in program.outputs]
        self.kernels: list[KernelLaunch] = []
        if evaluate(program.rows, bindings) == 0:
            self._add_sums_of_nothing(program, bindings)
        else:
            self._add(program, bindings)

    def record(self, handles: Mapping[str, int]) -> Iterator[int]:
        """What follows the device. `handles` has the kernel of each source."""
        for dtype, count in self.inputs:
            yield from (TORCH_DTYPES[dtype], count)
        yield from (self._outputs, len(self.buffers))
        for dtype, shape in self.buffers:
            yield from (TORCH_DTYPES[dtype], len(shape), *shape)
        yield len(self.kernels)
        for kernel in self.kernels:
            yield from (handles[kernel.source], *kernel.grid, *kernel.block)
            yield from (len(kernel.tensors), *kernel.tensors, len(kernel.numbers), *kernel.numbers)

    def _add(self, program: RowProgram, bindings: Bindings) -> None:
        geometry = geometry_of(program, functools.partial(evaluate, bindings=bindings), self._multiprocessors)
        (columns, lines), first_output = geometry.grid, len(self.inputs)
        if geometry.variant.loops_over_columns:
            parts = {"column_sum": evaluate(program.rows, bindings), "total": lines}
        else:
            parts = {"column_sum": lines, "total": lines * columns}
        tensors = list(range(first_output + self._outputs))
        unfinished: dict[int, list[tuple[Size, int, int]]] = {}
        for each in program.sums:
            width, output = 1 if each.name == "total" else each.width, first_output + each.tensor
            # The kernel has no code for an empty row, but the sum of its elements must still be written.
            count = 0 if geometry.variant.is_zero(each.width) else parts[each.name]
            if count != 1:
                tensors[output] = self._scratch(count * evaluate(width, bindings))
                unfinished.setdefault(count, []).append((width, tensors[output], output))
        self._launch(program, geometry, bindings, tensors)
        for count, sums in unfinished.items():
            self._add_last_sums(sums, bindings | {_PARTS: count})

    def _add_sums_of_nothing(self, program: RowProgram, bindings: Bindings) -> None:
        for each in program.sums:
            count = torch.Size(self.buffers[each.tensor][1]).numel()
            self._add_last_sums([(count, self._scratch(0), len(self.inputs) + each.tensor)], bindings | {_PARTS: 0})

    def _add_last_sums(self, sums: Sequence[tuple[Size, int, int]], bindings: Bindings) -> None:
        """Each sum is a width, the buffer of its parts, and its output."""
        widths, parts, outputs = zip(*sums, strict=True)
        program, value_of = column_sums_of(widths, _PARTS), functools.partial(evaluate, bindings=bindings)
        geometry = geometry_of(program, value_of, self._multiprocessors, is_last_sum=True)
        self._launch(program, geometry, bindings, [*parts, *outputs])

    def _scratch(self, count: int) -> int:
        self.buffers.append((torch.float32, [count]))
        return len(self.inputs) + len(self.buffers) - 1

    def _launch(self, program: RowProgram, geometry: Geometry, bindings: Bindings, tensors: Sequence[int]) -> None:
        source = source_of(program, geometry.variant)
        sizes = [evaluate(size, bindings) for size in source.sizes]
        numbers = [bits_of(evaluate(number, bindings)) for number in source.numbers]
        self.kernels.append(KernelLaunch(source.text, geometry.grid, geometry.block, tensors, sizes + numbers))
