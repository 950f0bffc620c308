"""Summaries by which two runs can be compared, without holding the outputs of both."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LENGTH = 4093  # A prime, so that the columns of a matrix do not each fall into places of their own.
_PIECE = 1024 * _LENGTH


@dataclass(frozen=True)
class Sketch:
    """Of inexact numbers, a count sketch: each is added to one of a few sums, with a random sign. It keeps distances.

    Of integers, an even sample. Either is the whole of a small tensor.
    """

    shape: torch.Size
    numbers: Tensor
    size: float = 0.0
    """The root mean square of the finite elements."""
    non_finite: tuple[float, ...] = ()
    """How many are NaN, and infinite in each direction."""

    @classmethod
    def of(cls, x: Tensor) -> "Sketch":
        elements = x.to_dense().flatten()
        if not (x.is_floating_point() or x.is_complex()):
            return cls(x.shape, elements[:: len(elements) // _LENGTH | 1].to("cpu", copy=True))
        elements = torch.view_as_real(elements.resolve_conj()).flatten() if x.is_complex() else elements
        generator = torch.Generator(x.device).manual_seed(0)
        summary = torch.stack([_summary(piece, generator) for piece in elements.split(_PIECE)]).sum(0).cpu()
        squares, *non_finite = summary[_LENGTH:].tolist()
        return cls(x.shape, summary[:_LENGTH], math.sqrt(squares / max(x.numel(), 1)), tuple(non_finite))

    @property
    def is_inexact(self) -> bool:
        return self.numbers.is_floating_point()

    def distance(self, other: "Sketch") -> float:
        """The size of the tensors' difference, or for integers the share of elements that differ."""
        if self.is_inexact:
            return float(self.numbers.dist(other.numbers)) / math.sqrt(max(self.shape.numel(), 1))
        return int(self.numbers.ne(other.numbers).sum()) / max(len(self.numbers), 1)


def _summary(piece: Tensor, generator: torch.Generator) -> Tensor:
    """The sums, followed by the sum of the squares and the counts of what is not finite."""
    rows = torch.nn.functional.pad(piece.double(), (0, -len(piece) % _LENGTH)).view(-1, _LENGTH)
    finite = rows.nan_to_num(0.0, 0.0, 0.0)
    signs = rows.new_empty(len(rows)).bernoulli_(generator=generator) * 2 - 1
    counts = torch.stack([rows.isnan(), rows.isposinf(), rows.isneginf()]).sum((1, 2))
    return torch.cat([signs @ finite, finite.square().sum()[None], counts])
