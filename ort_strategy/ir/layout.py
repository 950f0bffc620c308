"""A chain of view primitives as one strided window on the contiguous value at its root."""

from dataclasses import dataclass, replace

from ort_strategy.ir.graph import Value
from ort_strategy.ir.operators import VIEWS, Prim
from ort_strategy.ir.types import Shape, Size, contiguous_strides, numel, plain, same_size
from ort_strategy.torch_compat.operators import is_view


@dataclass(frozen=True)
class Layout:
    """Element `i` is element `offset + sum(i * strides)` of `base`, flattened."""

    base: Value
    offset: Size
    shape: Shape
    strides: Shape

    @property
    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or same_size(stride, wanted) for size, stride, wanted in dims)

    @property
    def is_whole_base(self) -> bool:
        """Whether this is all of `base`, in order, under some shape."""
        return self.is_contiguous and same_size(numel(self.shape), numel(self.base.type.shape))

    @property
    def has_channels_last(self) -> bool:
        """Whether this is an image, [batch, channels, ...], that keeps the channels of each pixel together."""
        if len(self.shape) < 3 or self.shape[1] == 1 or self.strides[1] != 1:
            return False
        steps = [stride for size, stride in zip(self.shape[2:], self.strides[2:], strict=True) if size != 1]
        # With three dimensions, a broadcast along the last is more likely a statistic of each token.
        return bool(steps) and (len(self.shape) > 3 or steps != [0])

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The same elements under another shape, or None if no strides are known to give them."""
        if self.is_contiguous:
            return replace(self, shape=shape, strides=contiguous_strides(shape))
        runs = self.runs()
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            length, stride = runs[-1]
            strides.append(plain(stride * covered))
            covered = covered * size
            if same_size(covered, length):
                runs.pop()
                covered = 1
        return None if runs else replace(self, shape=shape, strides=tuple(reversed(strides)))

    def expanded(self, shape: Shape) -> "Layout":
        """The same elements broadcast to `shape`."""
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def runs(self) -> list[tuple[Size, Size]]:
        """The length and stride of each stretch of dimensions that steps evenly, outermost first."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if runs and same_size(runs[-1][1], size * stride):
                runs[-1] = (runs[-1][0] * size, stride)
            else:
                runs.append((size, stride))
        return runs


def channels_last(rank: int) -> tuple[int, ...]:
    """The permutation that moves the channels of an image to the end."""
    return (0, *range(2, rank), 1)


def channels_first(rank: int) -> tuple[int, ...]:
    """The permutation that moves them back."""
    return (0, rank - 1, *range(1, rank - 1))


def layout_of(value: Value) -> Layout:
    """Where the elements of `value` lie. A value that is not a view is its own base."""
    node, shape = value.node, value.type.shape
    if node is None or node.op not in VIEWS:
        return Layout(value, 0, shape, contiguous_strides(shape))
    parent = layout_of(node.args[0])
    offset, strides = parent.offset, list(parent.strides)
    match node.op:
        case Prim.RESHAPE:
            reshaped = parent.reshaped(shape)
            assert reshaped is not None, "the builder copies what cannot be reshaped in place"
            return reshaped
        case Prim.PERMUTE:
            strides = [strides[dim] for dim in node.kwargs["order"]]
        case Prim.SLICE:
            dim = node.kwargs["dim"]
            offset = plain(offset + node.kwargs["start"] * strides[dim])
            strides[dim] = plain(strides[dim] * node.kwargs["step"])
        case Prim.EXPAND:
            return parent.expanded(shape)
    return Layout(parent.base, offset, shape, tuple(strides))


def root_of(value: Value) -> Value:
    """In an ATen graph: the value whose memory `value` is a view of, or else `value` itself."""
    return root_of(value.node.args[0]) if value.node and is_view(value.op) else value
