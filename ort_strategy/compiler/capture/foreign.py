"""What the backend can learn of a frame that the user's own `torch.compile` is converting."""

from dataclasses import dataclass

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context
from torch._guards import CompileContext
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.compiler.capture import causes
from ort_strategy.compiler.capture.causes import Cause
from ort_strategy.compiler.capture.history import WARN_AT, Region
from ort_strategy.compiler.capture.modules import owner_of
from ort_strategy.ledger import Ledger, Remark

_REGIONS = WeakIdKeyDictionary()


@dataclass(frozen=True)
class ForeignFrame:
    owner: nn.Module | None
    region: Region
    cause: Cause
    graph_break: Remark | None

    @classmethod
    def current(cls) -> "ForeignFrame":
        tracer = InstructionTranslator.current_tx()
        code, owner = tracer.f_code, owner_of(tracer.f_locals)
        name = code.co_qualname if owner is None else type(owner).__name__
        regions = _REGIONS.setdefault(code if owner is None else owner, {})
        region = regions.setdefault(id(code), Region(name, f"{code.co_filename}:{code.co_firstlineno}"))
        failure = get_metrics_context()._metrics.get("recompile_reason")
        cause = causes.explain(failure, tracer.f_locals) if failure and region.conversions else causes.FIRST_CALL
        end = tracer.output.compile_subgraph_reason
        return cls(owner, region, cause, causes.graph_break(end.reason, end.user_stack) if end.graph_break else None)

    def record(self, ledger: Ledger) -> None:
        """Count the export. Dynamo enforces the limit, and never calls the backend again, so say so beforehand."""
        region, conversion = self.region, CompileContext.current_compile_id()
        if self.graph_break is not None:
            ledger.add_graph_break(self.graph_break)
        if conversion in region.conversions:  # DDP hands over one graph in parts.
            return
        region.conversions.append(conversion)
        region.count(self.cause)
        at_limit = len(region.conversions) == torch._dynamo.config.recompile_limit
        if at_limit:
            ledger.add_limit_reached(region.limit_remark(self.cause))
        if at_limit or region.exports_for(self.cause) == WARN_AT:
            region.warn(self.cause)
