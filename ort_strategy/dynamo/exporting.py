"""Turning one Dynamo graph into a callable, and opening its record."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ort_strategy.compiler.graph import compile_graph
from ort_strategy.debug import DebugOptions, LogLevel, say
from ort_strategy.diagnostics.statistics import Export
from ort_strategy.dynamo.guards import adjust_guards
from ort_strategy.options import Options
from ort_strategy.torch_compat.check import suspecting_untested_torch

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Exporter:
    """The part of the backend that is the same under `torch.compile` and under this package's own capture."""

    options: Options
    debug: DebugOptions

    @suspecting_untested_torch()
    def export(
        self, gm: fx.GraphModule, example_inputs: Sequence[Any], region: str, cause: str
    ) -> tuple[Callable[..., Any], Export]:
        adjust_guards(self.options.skip_check)
        say(self.debug, LogLevel.INFO, f"exporting {region}: {cause}")
        say(self.debug, LogLevel.DEVINFO, gm.graph)
        export = Export(cause=cause, region=region, name=f"{self.debug.onnx_prefix or 'graph'}_{next(_numbers)}")
        return compile_graph(gm, list(example_inputs), self.options, self.debug, export), export
