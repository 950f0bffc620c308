"""Samples a model's first calls, those after each export and a few later, and speaks up if work runs outside graphs."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import torch

from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics import arithmetic
from ort_strategy.diagnostics.arithmetic import Sample
from ort_strategy.diagnostics.history import between_calls, recent_calls
from ort_strategy.diagnostics.places import costly_places
from ort_strategy.diagnostics.statistics import Statistics
from ort_strategy.dynamo.entry_frames import name_of
from ort_strategy.errors import ORTWarning, UnsupportedError
from ort_strategy.torch_compat.private import (
    current_graph_task_id,
    next_sequence_number,
    pytree,
)

_REFUSED_SHARE = 0.1
_WARNED_SHARE = 0.5
_SAMPLED_LOSSES = 2
# Python that is not captured can take another branch with no export to show for it.
_LATER_CALLS = frozenset(4**power for power in range(4, 16))


class Sampler:
    def __init__(self, statistics: Statistics, strict: bool, debug: DebugOptions) -> None:
        self._statistics, self._strict, self._debug = statistics, strict, debug
        self._sampled_at: dict[Hashable, int] = {}
        self._has_warned = False
        self._counts = Counter[Hashable]()
        self._losses = 0

    def sample_loss(self, loss: torch.Tensor) -> None:
        """For a framework that shows the loss of each step."""
        if self._losses < _SAMPLED_LOSSES:
            self._statistics.add_sample((id(self), True), Sample(outside=between_calls(loss)))
            self._losses += 1
            self._judge(is_settled=self._losses == _SAMPLED_LOSSES)

    def sample_result(self, call: Callable[[], Any]) -> Any:
        """For Python around the captured calls, whose products show in the history of what it returns."""
        if self._losses >= _SAMPLED_LOSSES:
            return call()
        first_node, result = next_sequence_number(), call()
        has_called = recent_calls and recent_calls[-1].start >= first_node
        losses = (x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn)
        if has_called and (loss := next(losses, None)) is not None:
            self.sample_loss(loss)
        return result

    def is_due(self, target: Callable[..., Any]) -> bool:
        """Checkpointing calls modules again in backward, and that is no new work of the step."""
        self._counts[key := _key(target)] += 1
        is_news = self._sampled_at.get(key) != self._changes() or self._counts[key] in _LATER_CALLS
        return is_news and current_graph_task_id() == -1 and arithmetic.can_sample()

    def sample(self, target: Callable[..., Any], call: Callable[[], Any]) -> Any:
        key, changes = _key(target), self._changes()
        with arithmetic.sampled() as sample, arithmetic.in_call(name_of(target)):
            result = call()
        self._statistics.add_sample(key, sample)
        # By its second call, the other modules of a step have been seen too.
        sample.on_change = functools.partial(self._judge, is_settled=key in self._sampled_at)
        sample.on_change()
        self._sampled_at[key] = changes
        return result

    def _changes(self) -> int:
        statistics = self._statistics
        return len(statistics.exports) + len(statistics.graph_breaks) + len(statistics.limits_reached)

    def _judge(self, is_settled: bool) -> None:
        statistics = self._statistics
        samples = [sample for (_, grad), sample in statistics.samples.items() if grad == torch.is_grad_enabled()]
        if not (places := costly_places(samples, [statistics])):
            return
        share, worst = sum(place.share for place in places), places[0]
        message = (
            f"{share:.0%} of the model's arithmetic runs in torch, outside any graph. Most is in {worst.name}. "
            f"{worst.reason.rstrip('.')}{worst.source and f', at {worst.source}'}. {worst.cure} "
            "ort_strategy.report() lists each place."
        )
        if self._strict and share > _REFUSED_SHARE:
            raise UnsupportedError(f"strict is set, and {message}")
        if is_settled and share > _WARNED_SHARE and not self._has_warned:
            self._has_warned = True
            with warnings_as_set_by(self._debug):
                warnings.warn(message, ORTWarning, stacklevel=1)


def _key(target: Callable[..., Any]) -> tuple[int, bool]:
    """A bound method is a new object each time."""
    return id(target.__func__ if type(target) is MethodType else target), torch.is_grad_enabled()
