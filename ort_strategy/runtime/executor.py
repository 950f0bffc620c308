"""Runs a plan."""

from collections.abc import Callable
from typing import Any

from ort_strategy.options import Options
from ort_strategy.runtime.plan import Plan, SessionStep
from ort_strategy.runtime.script import as_function
from ort_strategy.runtime.sizes import Bindings


class Executor:
    """A plan with its sessions loaded. Several threads may run it at once."""

    run: Callable[[list[Any], Bindings], list[Any]]
    """Empties the list of arguments, so that each can be freed after its last use. May add to the bindings."""

    def __init__(self, plan: Plan, options: Options, *, before_backward: bool = False) -> None:
        """Raises `UnsupportedError` if ONNX Runtime refuses one of the plan's models."""
        self.plan = plan
        self.sessions = sum(isinstance(step, SessionStep) for step in plan.steps)
        self.run = as_function(plan, lambda step: step.model.load(options, before_backward))
