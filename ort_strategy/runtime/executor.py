"""Runs a plan."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ort_strategy.options import Options
from ort_strategy.runtime.plan import Plan, SessionStep, Stage
from ort_strategy.runtime.script import as_function
from ort_strategy.runtime.sizes import Bindings


class Executor:
    """A plan with its sessions loaded. Several threads may run it at once."""

    run: Callable[[list[Any], Bindings], Any]
    """Empties the list of arguments, so that each can be freed after its last use. May add to the bindings.

    It gives the outputs, or an iterator over those of each stage.
    """

    def __init__(
        self, plan: Plan, options: Options, *, before_backward: bool = False, stages: Sequence[Stage] = ()
    ) -> None:
        """Raises `UnsupportedError` if ONNX Runtime refuses one of the plan's models."""
        self.plan = plan
        models = [step.model for step in plan.steps if isinstance(step, SessionStep)]
        uses, distinct = Counter(map(id, models)), {id(model): model for model in models}
        # Each result of a repeated block has others of its size, so none is outsized.
        loaded = {key: x.load(options, before_backward and uses[key] == 1, len(models)) for key, x in distinct.items()}
        self.sessions = len(models)
        self.run = as_function(plan, lambda step: loaded[id(step.model)], stages)
