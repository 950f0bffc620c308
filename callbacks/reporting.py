"""What ran where, on the console and in the logger."""

from typing import Any

from ort_strategy.diagnostics.report import Report, report
from ort_strategy.integrations.lightning_base import Callback

_COUNTS = ("exports", "export_seconds", "ort_calls", "ort_nodes", "torch_nodes")


class ORTReport(Callback):
    """Prints the report after the first steps, and logs its figures as `ort/...`.

    The figures are logged with the table and after every later epoch.

    Args:
        after_steps: Training batches to wait for. A shorter run prints the table when it ends.
    """

    def __init__(self, after_steps: int = 3) -> None:
        if after_steps < 1:
            raise ValueError(f"after_steps must be 1 or more, not {after_steps}.")
        self.after_steps = after_steps
        self._steps = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._steps = 0

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._steps += 1
        if self._steps == self.after_steps:
            _show(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps > self.after_steps:
            _log(trainer, report(pl_module))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps < self.after_steps:
            _show(trainer, pl_module)


def _show(trainer: Any, module: Any) -> None:
    snapshot = report(module)
    module.print(f"\n{snapshot}\n")
    _log(trainer, snapshot)


def _log(trainer: Any, snapshot: Report) -> None:
    figures = {name: getattr(snapshot, name) for name in _COUNTS}
    figures["fallbacks"] = sum(not fallback.deliberate for fallback in snapshot.fallbacks)
    figures["graph_breaks"] = len(snapshot.graph_breaks)
    for logger in trainer.loggers:
        logger.log_metrics({f"ort/{name}": float(value) for name, value in figures.items()}, step=trainer.global_step)
