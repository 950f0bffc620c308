"""Turning one Dynamo graph into a callable, and opening its record."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ort_strategy.aot.checkpoints import as_in_eager
from ort_strategy.compiler.graph import Binding, compile_graph, load_graph
from ort_strategy.debug import DebugOptions, LogLevel, say, warnings_as_set_by
from ort_strategy.diagnostics.fallbacks import record_fallbacks
from ort_strategy.diagnostics.statistics import Export, Fallback
from ort_strategy.dynamo.guards import adjust_guards
from ort_strategy.dynamo.subclasses import SubclassGraph
from ort_strategy.options import Options
from ort_strategy.torch_compat.check import suspecting_untested_torch
from ort_strategy.torch_compat.patches.late_reads import assumed_globals
from ort_strategy.torch_compat.private import InstructionTranslator

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Exporter:
    """The part of the backend that is the same under `torch.compile` and under this package's own capture."""

    options: Options
    debug: DebugOptions

    @suspecting_untested_torch()
    def export(
        self, gm: fx.GraphModule, example_inputs: Sequence[Any], region: str, cause: str
    ) -> tuple[Callable[..., Any], Export, Binding | None]:
        adjust_guards(self.options.skip_check)
        say(self.debug, LogLevel.INFO, f"exporting {region}: {cause}")
        say(self.debug, LogLevel.DEVINFO, gm.graph)
        export = self._new_export(region, cause)
        assumed = assumed_globals(InstructionTranslator.current_tx().output)
        compiled, binding = compile_graph(gm, list(example_inputs), self.options, self.debug, export, assumed)
        return compiled, export, binding

    def load(self, binding: Binding, region: str, cause: str) -> tuple[Callable[..., Any] | None, Export]:
        say(self.debug, LogLevel.INFO, f"loading {region}: {cause}")
        export = self._new_export(region, cause)
        return load_graph(binding, self.options, self.debug, export), export

    def _new_export(self, region: str, cause: str) -> Export:
        return Export(cause=cause, region=region, name=f"{self.debug.onnx_prefix or 'graph'}_{next(_numbers)}")

    def for_subclasses(self, gm: fx.GraphModule, compiled: Callable[..., Any], export: Export) -> Callable[..., Any]:
        """For a graph whose tensor subclasses were traced as plain tensors."""

        def refuse(reason: str) -> None:
            with warnings_as_set_by(self.debug):
                record_fallbacks([Fallback("the whole graph", reason, export.region)], self.options, export)
            export.ort_nodes, export.torch_nodes = 0, export.ort_nodes + export.torch_nodes

        return SubclassGraph(gm.graph, compiled, as_in_eager(gm), refuse)

    def leave_in_torch(self, gm: fx.GraphModule) -> Callable[..., Any]:
        adjust_guards(self.options.skip_check)
        return as_in_eager(gm)
