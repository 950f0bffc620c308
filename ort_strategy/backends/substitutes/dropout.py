"""What every back end's dropout shares."""

import functools
from collections.abc import Callable

from torch import Tensor

from ort_strategy.ops.backend import Backend, Substitute
from ort_strategy.options import Options


def dropout_substitute(drop: Callable[[Options, Backend, Tensor, float], Tensor | None]) -> Substitute:
    """`drop` sees only calls that draw a mask, and gives None to leave one to torch."""

    @functools.wraps(drop)
    def dropout(
        options: Options, backend: Backend, original: Callable[..., Tensor], x: Tensor, p: float, train: bool
    ) -> Tensor:
        if not train or p == 0:
            return x  # As in eager. The decomposition gives a copy, which a later change in place would tell apart.
        if p == 1:
            return x * 0  # Eager draws nothing here, and the operator's decomposition would.
        dropped = drop(options, backend, x, float(p)) if 0 < p < 1 and x.is_floating_point() else None
        return original(x, p, train) if dropped is None else dropped

    return dropout
