"""Lightning callbacks, for `lightning.pytorch` and `pytorch_lightning` alike."""

from ort_strategy.callbacks.capture import ORTCallback
from ort_strategy.callbacks.export import ONNXExport
from ort_strategy.callbacks.parity import ParityCheck
from ort_strategy.callbacks.reporting import ORTReport

__all__ = ["ONNXExport", "ORTCallback", "ORTReport", "ParityCheck"]
