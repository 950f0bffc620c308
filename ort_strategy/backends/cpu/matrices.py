"""Follows a matrix through the reshapes and transposes of an ATen graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from ort_strategy.ir import Node, Shape, Value, same_shape

aten = torch.ops.aten

RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default, aten.clone.default}


@dataclass(frozen=True)
class Matrix:
    """A matrix of `shape`. `value` is its transpose, or else holds its elements in order under any shape."""

    value: Value
    shape: Shape
    transposed: bool = False

    @classmethod
    def of(cls, value: Value, transposed: bool = False) -> "Matrix":
        return cls(value, value.type.shape[::-1] if transposed else value.type.shape, transposed)

    @property
    def is_flat(self) -> bool:
        """Whether `value` has the matrix's own two dimensions."""
        return self.transposed or same_shape(self.value.type.shape, self.shape)

    def source(self) -> "Matrix":
        """The earliest value that holds the matrix."""
        node = self.value.node
        earlier = self._across(node, node.inputs[0]) if node and node.inputs else None
        return earlier.source() if earlier else self

    def readers(self, users: Mapping[Value, list[Node]]) -> Iterator[tuple[Node, "Matrix"]]:
        """Every node that computes with the matrix from here on, and the form in which it gets it."""
        for node in users[self.value]:
            later = self._across(node, node.output) if node.outputs else None
            yield from later.readers(users) if later else [(node, self)]

    def _across(self, node: Node, value: Value) -> "Matrix | None":
        """The matrix in `value`, which is on the other side of `node`, if that only reshapes or transposes."""
        if node.op in RESHAPES and not self.transposed:
            return replace(self, value=value)
        if self.is_flat and (node.op is aten.t.default or (node.op is aten.permute.default and node.args[1] == [1, 0])):
            return Matrix(value, self.shape, not self.transposed)
        return None
