"""The strategy behind `Fabric(strategy="ort")`."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from ort_strategy.diagnostics.progress import announce_exports
from ort_strategy.diagnostics.statistics import statistics_of
from ort_strategy.dynamo.call_hooks import CallHook
from ort_strategy.dynamo.tree import CapturedTree
from ort_strategy.errors import ORTWarning
from ort_strategy.integrations.autoload import FABRIC_PACKAGES
from ort_strategy.integrations.bookkeeping import is_metric, is_redirected, keep_bookkeeping_in_python
from ort_strategy.integrations.deferred import DeferredStrategy
from ort_strategy.integrations.optimizers import fuse_if_stock
from ort_strategy.options import Options, as_options

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as Strategy
else:
    Strategy = object  # DeferredStrategy supplies the real one.


class ORTFabricStrategy(DeferredStrategy, Strategy):
    """Runs the modules given to `fabric.setup` on ONNX Runtime: alone on one device, and with DDP on several.

    Args:
        options: How the modules are captured and run.
        **ddp_kwargs: Any argument of Fabric's `DDPStrategy`, such as `find_unused_parameters` or `start_method`.
    """

    _packages = FABRIC_PACKAGES
    _precision_argument = "precision"

    def __init__(self, options: Options | Mapping[str, Any] | None = None, **ddp_kwargs: Any) -> None:
        super().__init__(**ddp_kwargs)
        self.options = as_options(options)
        if self.options.capture == "step":
            warnings.warn('capture="step" has no effect under Fabric, which runs no step.', ORTWarning, stacklevel=2)

    def setup_module(self, module: nn.Module) -> Any:
        # Fabric has no teardown, so the capture lasts as long as the module.
        keep_bookkeeping_in_python()
        CapturedTree(module, self.options, leave_out=is_metric, look_through=is_redirected)
        CallHook.of(module).show_to_dynamo()  # So that a later `torch.compile` does not pass it by in silence.
        if self.is_global_zero:
            announce_exports(statistics_of(module), print)
        return super().setup_module(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        fuse_if_stock(optimizer)
        return super().setup_optimizer(optimizer)
