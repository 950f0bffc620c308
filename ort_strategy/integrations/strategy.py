"""The strategy behind `Trainer(strategy="ort")`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ort_strategy.integrations.autoload import TRAINER_PACKAGES
from ort_strategy.integrations.deferred import DeferredStrategy
from ort_strategy.integrations.wrapping import Wrapping
from ort_strategy.options import Options, as_options

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as Strategy
else:
    Strategy = object  # DeferredStrategy supplies the real one.


class ORTStrategy(DeferredStrategy, Strategy):
    """Trains a LightningModule on ONNX Runtime: alone on one device, and with DDP on several.

    Args:
        options: How the model is captured and run.
        **ddp_kwargs: Any argument of Lightning's `DDPStrategy`, such as `find_unused_parameters` or `start_method`.
    """

    _packages = TRAINER_PACKAGES
    _precision_argument = "precision_plugin"

    wrapping: Wrapping
    """Present from `setup` to `teardown`."""

    def __init__(self, options: Options | Mapping[str, Any] | None = None, **ddp_kwargs: Any) -> None:
        super().__init__(**ddp_kwargs)
        self.options = as_options(options)

    def setup(self, trainer: "Trainer") -> None:
        super().setup(trainer)
        self._unwrap()
        self.wrapping = Wrapping(self.lightning_module, self.options)

    def teardown(self) -> None:
        self._unwrap()
        super().teardown()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step(training=True):
            return super().training_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with self._step():
            return super().backward(closure_loss, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().predict_step(*args, **kwargs)

    def _step(self, training: bool = False) -> AbstractContextManager[None]:
        """After teardown, a step is plain torch."""
        return self.wrapping.step(training) if "wrapping" in vars(self) else nullcontext()

    def _unwrap(self) -> None:
        if (wrapping := vars(self).pop("wrapping", None)) is not None:
            wrapping.undo()
