"""What the backend can learn of a frame that the user's own `torch.compile` is converting."""

from dataclasses import dataclass

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.diagnostics.statistics import Remark, Statistics
from ort_strategy.dynamo import causes
from ort_strategy.dynamo.causes import Cause
from ort_strategy.dynamo.regions import WARN_AT, Region
from ort_strategy.torch_compat.dynamo import recompile_reason
from ort_strategy.torch_compat.modules import owner_of
from ort_strategy.torch_compat.private import CompileContext, InstructionTranslator, dynamo_config

_REGIONS = WeakIdKeyDictionary()


@dataclass(frozen=True)
class UserFrame:
    owner: nn.Module | None
    region: Region
    cause: Cause
    graph_break: Remark | None

    @classmethod
    def current(cls) -> "UserFrame":
        tracer = InstructionTranslator.current_tx()
        code, owner = tracer.f_code, owner_of(tracer.f_locals)
        name = code.co_qualname if owner is None else type(owner).__name__
        regions = _REGIONS.setdefault(code if owner is None else owner, {})
        region = regions.setdefault(id(code), Region(name, f"{code.co_filename}:{code.co_firstlineno}"))
        failure = recompile_reason()
        cause = causes.explain(failure, tracer.f_locals) if failure and region.conversions else causes.FIRST_CALL
        end = tracer.output.compile_subgraph_reason
        return cls(owner, region, cause, causes.graph_break(end.reason, end.user_stack) if end.graph_break else None)

    def record(self, statistics: Statistics) -> None:
        """Count the export. Dynamo enforces the limit, and never calls the backend again, so say so beforehand."""
        region, conversion = self.region, CompileContext.current_compile_id()
        if self.graph_break is not None:
            statistics.add_graph_break(self.graph_break)
        if conversion in region.conversions:  # DDP hands over one graph in parts.
            return
        region.conversions.append(conversion)
        region.count(self.cause)
        at_limit = len(region.conversions) == dynamo_config.recompile_limit
        if at_limit:
            statistics.add_limit_reached(region.limit_remark(self.cause))
        if at_limit or region.exports_for(self.cause) == WARN_AT:
            region.warn(self.cause)
