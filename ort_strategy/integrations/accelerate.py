"""A model that Accelerate prepares is captured in place, as under Fabric."""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ort_strategy.dynamo.tree import CapturedTree
from ort_strategy.integrations.losses import sample_losses
from ort_strategy.integrations.wrapping import is_metric
from ort_strategy.options import Options


def preparing_accelerator(callers: Iterable[FrameType]) -> Any:
    """The `Accelerator`, if it is what asks `torch.compile` for a whole model."""
    frame = next((each for each in callers if each.f_globals.get("__name__", "").startswith("accelerate.")), None)
    return frame.f_locals["self"] if frame and frame.f_code.co_qualname == "Accelerator.prepare_model" else None


def capture_prepared(model: Any, options: Options, accelerator: Any) -> Callable[..., Any]:
    """A trainer evaluates the model that it was given, and may call its methods or parts, bypassing any wrapper."""
    module = model.module if isinstance(model, DistributedDataParallel) else model
    tree = CapturedTree(module, options, leave_out=is_metric)
    if accelerator is not None:
        sample_losses(accelerator, tree.tracer.sampler)
    return model.__call__
