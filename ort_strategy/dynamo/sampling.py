"""Samples a model's first calls, those after each export and a few later, and speaks up if work runs outside graphs."""

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from types import MethodType
from typing import Any

import torch

from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics.arithmetic import STEP, Sample
from ort_strategy.diagnostics.history import step_from_history
from ort_strategy.diagnostics.places import Place, costly_places
from ort_strategy.diagnostics.profiling import active_sample, can_sample, count_calls, in_call
from ort_strategy.diagnostics.statistics import CallKey, Statistics, samples_of
from ort_strategy.diagnostics.steps import profiled_step, recent_calls
from ort_strategy.dynamo.entry_frames import name_of
from ort_strategy.dynamo.methods import StandIn
from ort_strategy.errors import ORTWarning, UnsupportedError
from ort_strategy.torch_compat.private import current_graph_task_id, next_sequence_number, pytree
from ort_strategy.torch_compat.profiler import Recording
from ort_strategy.torch_compat.stacks import roots_of_backward, stack

_REFUSED_SHARE = 0.1
_WARNED_SHARE = 0.5
_SAMPLED_RESULTS = 2
_LAST_STEP_TRIED = 8
# Python that is not captured can take another branch with no export to show for it.
_LATER_CALLS = frozenset(4**power for power in range(4, 16))
_LOSS_METHOD = "compute_loss"
"""All of a step's forward, in the Trainer of transformers and those derived from it."""


class Sampler:
    def __init__(self, statistics: Statistics, strict: bool, debug: DebugOptions) -> None:
        self.answers_for_steps = False
        """Whether `strict` covers the code between calls. A user who wraps one module in their own loop has chosen."""
        self._statistics, self._strict, self._debug = statistics, strict, debug
        self._sampled_at: dict[Hashable, int] = {}
        self._counts = Counter[Hashable]()
        self._results = 0
        self._latest_backward = -1

    def is_due(self, key: Hashable) -> bool:
        """Checkpointing calls modules again in backward, and that is no new work of the step."""
        self._counts[key] += 1
        is_news = self._sampled_at.get(key) != self._changes() or self._counts[key] in _LATER_CALLS
        return is_news and current_graph_task_id() == -1 and can_sample()

    def sample(self, target: Callable[..., Any], call: Callable[[], Any]) -> Any:
        key, changes, recording = key_of(target), self._changes(), Recording()
        token = active_sample.set(sample := Sample())
        try:
            with recording, in_call(name_of(target)):
                result = call()
        finally:
            active_sample.reset(token)
        if recording.is_complete:
            count_calls(recording.calls, sample)
            self._statistics.add_sample(key, sample)
            # By its second call, the other modules of a step have been seen too.
            is_settled = key in self._sampled_at
            sample.on_backward = functools.partial(self._sample_history, threading.get_ident(), is_settled)
            self._judge([self._statistics], is_settled, in_training=torch.is_grad_enabled())
            self._sample_next_step_of_trainer()
        self._sampled_at[key] = changes
        return result

    def is_step_due(self) -> bool:
        """The first step often does things once."""
        return self.is_due(STEP) and self._counts[STEP] > 1

    def sample_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a trainer's method that has all of a step's forward. That also shows work which has no gradient."""
        if not (can_sample() and torch.is_grad_enabled()):
            return method(*args, **kwargs)
        changes = self._changes()
        with profiled_step(self._statistics) as step:
            result = method(*args, **kwargs)
        if step.is_profiled or self._counts[STEP] >= _LAST_STEP_TRIED:
            self._sampled_at[STEP] = changes
        if step.is_profiled:
            step.record()
            self._judge(step.models, is_settled=True, covers_step=True)
        return result

    def sample_result(self, call: Callable[[], Any]) -> Any:
        """For Python around the captured calls, whose products show in the history of what it returns."""
        if self._results >= _SAMPLED_RESULTS:
            return call()
        first_node, result = next_sequence_number(), call()
        roots = [x.grad_fn for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn]
        if roots and recent_calls and recent_calls[-1].nodes.start >= first_node:
            self._results += 1
            self._judge(self._read_history(roots), self._results == _SAMPLED_RESULTS, covers_step=True)
        return result

    def _changes(self) -> int:
        statistics = self._statistics
        return len(statistics.exports) + len(statistics.graph_breaks) + len(statistics.limits_reached)

    def _sample_next_step_of_trainer(self) -> None:
        """Such a trainer tells a model nothing of its steps, so only the model's callers show it."""
        owners = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == _LOSS_METHOD)
        trainer = next((owner for owner in owners if hasattr(owner, "accelerator")), None)
        if trainer is None or not torch.is_grad_enabled() or isinstance(getattr(trainer, _LOSS_METHOD), StandIn):
            return

        def sample_once(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                stand_in.remove()
            return self.sample_step(method, *args, **kwargs)

        stand_in = StandIn(trainer, _LOSS_METHOD, sample_once)

    def _sample_history(self, thread: int, is_settled: bool) -> None:
        """In a loop of the user's, only what leads to the loss is known to be part of the step."""
        is_new, self._latest_backward = self._latest_backward != current_graph_task_id(), current_graph_task_id()
        if is_new or torch.is_grad_enabled():
            self._judge(self._read_history(roots_of_backward(thread)), is_settled, covers_step=self.answers_for_steps)

    def _read_history(self, roots: list[Any]) -> Collection[Statistics]:
        if (step := next((step for step in self._statistics.steps if step.is_profiled), None)) is None:
            (step := step_from_history(roots, self._statistics)).record()
        return step.models

    def _judge(
        self, models: Collection[Statistics], is_settled: bool, in_training: bool = True, covers_step: bool = False
    ) -> None:
        places = costly_places(samples_of(models, in_training=in_training), models)
        refusable = [place for place in places if covers_step or place.name != STEP]
        if self._strict and _share(refusable) > _REFUSED_SHARE:
            raise UnsupportedError(f"strict is set, and {_describe(refusable)}")
        if is_settled and _share(places) > _WARNED_SHARE and not any(model.has_warned_of_share for model in models):
            for model in models:
                model.has_warned_of_share = True
            with warnings_as_set_by(self._debug):
                warnings.warn(_describe(places), ORTWarning, stacklevel=1)


def _share(places: list[Place]) -> float:
    return sum(place.share for place in places)


def _describe(places: list[Place]) -> str:
    worst = places[0]
    return (
        f"{_share(places):.0%} of the model's arithmetic runs in torch, outside any graph. Most is in {worst.name}. "
        f"{worst.reason.rstrip('.')}{worst.source and f', at {worst.source}'}. {worst.cure} "
        "ort_strategy.report() lists each place."
    )


def key_of(target: Callable[..., Any]) -> CallKey:
    """A bound method is a new object each time."""
    return id(target.__func__ if type(target) is MethodType else target), torch.is_grad_enabled()
