"""A model that Accelerate prepares is captured in place, as under Fabric."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ort_strategy.dynamo.tree import CapturedTree
from ort_strategy.integrations.bookkeeping import is_metric
from ort_strategy.options import Options
from ort_strategy.torch_compat.stacks import stack


def is_being_prepared() -> bool:
    """Whether it is an `Accelerator` that asks `torch.compile` for a whole model."""
    frame = next((each for each in stack() if each.f_globals.get("__name__", "").startswith("accelerate.")), None)
    return frame is not None and frame.f_code.co_qualname == "Accelerator.prepare_model"


def capture_prepared(model: Any, options: Options) -> Callable[..., Any]:
    """A trainer evaluates the model that it was given, and may call its methods or parts, bypassing any wrapper."""
    module = model.module if isinstance(model, DistributedDataParallel) else model
    CapturedTree(module, options, leave_out=is_metric)
    return model.__call__
