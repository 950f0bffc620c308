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
    size: float
    """The root mean square of the finite elements."""
    non_finite: Tensor
    """Like sums of a code for each NaN and infinity, so that their kinds and places show."""

    @classmethod
    def of(cls, x: Tensor) -> "Sketch":
        elements = x.to_dense().flatten()
        if not (x.is_floating_point() or x.is_complex()):
            sample = elements[:: len(elements) // _LENGTH | 1].to("cpu", copy=True)
            return cls(x.shape, sample, 0.0, sample[:0])
        elements = torch.view_as_real(elements.resolve_conj()).flatten() if x.is_complex() else elements
        generator = torch.Generator(x.device).manual_seed(0)
        totals = torch.stack([_sums(piece, generator) for piece in elements.split(_PIECE)]).sum(0)
        numbers, squares, codes = totals.cpu()
        return cls(x.shape, numbers, math.sqrt(squares.sum() / max(x.numel(), 1)), codes)

    @property
    def is_inexact(self) -> bool:
        return self.numbers.is_floating_point()

    def distance(self, other: "Sketch") -> float:
        """The size of the tensors' difference, or for integers the share of elements that differ."""
        if self.is_inexact:
            return float(self.numbers.dist(other.numbers)) / math.sqrt(max(self.shape.numel(), 1))
        return int(self.numbers.ne(other.numbers).sum()) / max(len(self.numbers), 1)


def _sums(piece: Tensor, generator: torch.Generator) -> Tensor:
    """Of the finite elements, of their squares, and of the codes of the others."""
    rows = torch.nn.functional.pad(piece.double(), (0, -len(piece) % _LENGTH)).view(-1, _LENGTH)
    signs = torch.empty_like(rows).bernoulli_(generator=generator).mul_(2).sub_(1)
    finite = rows.nan_to_num(0.0, 0.0, 0.0)
    codes = rows.nan_to_num(1.0, 2.0, 4.0).sub_(finite)
    return torch.stack([(a * b).sum(0) for a, b in ((finite, signs), (finite, finite), (codes, signs))])
