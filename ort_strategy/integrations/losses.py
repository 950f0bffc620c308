"""In a loop of the user's, the work between the calls of modules shows only in the history of the loss."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ort_strategy.dynamo.sampling import Sampler


def sample_losses(framework: Any, sampler: Sampler) -> None:
    """Show `sampler` what `framework.backward` is given, unless an earlier model's is shown it."""
    if not isinstance(framework.backward, _SampledBackward):
        framework.backward = _SampledBackward(framework.backward, sampler)


class _SampledBackward:
    def __init__(self, backward: Callable[..., Any], sampler: Sampler) -> None:
        self._backward, self._sampler = backward, sampler
        # Fabric refuses a plain `loss.backward()` if its strategy seems to have a `backward` of its own.
        functools.update_wrapper(self, backward, updated=())

    def __call__(self, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._sampler.sample_loss(loss)
        return self._backward(loss, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the framework's object gets the plain method."""
        return operator.getitem, ((self._backward,), 0)
