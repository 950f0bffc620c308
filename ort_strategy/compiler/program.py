"""A Dynamo graph once it is differentiated and split, in the form that the disk cache keeps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ort_strategy.aot import tracing
from ort_strategy.compiler.cache.description import share_memory
from ort_strategy.compiler.cache.entry import Entry
from ort_strategy.compiler.cache.pickling import Deferred
from ort_strategy.compiler.pipeline import Compiled, Pipeline, decompositions
from ort_strategy.diagnostics.flops import Count
from ort_strategy.ir import Graph, Signature
from ort_strategy.ir.arithmetic import operations_of
from ort_strategy.ops.registrations import user_gradients
from ort_strategy.passes.gradients import may_have_custom_backward
from ort_strategy.passes.partition import Backward
from ort_strategy.passes.stages import gradient_stages
from ort_strategy.passes.subgraphs import SUBGRAPH
from ort_strategy.runtime.gradient_hooks import InnerUses, inner_uses
from ort_strategy.runtime.plan import Stage
from ort_strategy.runtime.saved_tensors import Saving
from ort_strategy.runtime.sizes import Bindings, Reading, evaluate, readings, symbols_in

Present = tuple[bool, ...]
"""Which of the differentiable results have a gradient."""


@dataclass(frozen=True)
class Program:
    """All that is known of a graph once it is traced. The disk cache pickles this."""

    signature: Signature
    convention: tracing.Convention
    obstacle_to_replay: str | None
    forward: Deferred[Graph]
    backward: Deferred[Backward]
    symbols: list[Reading]
    inner_uses: InnerUses
    saving: Saving
    stages: list[Stage]
    operations: Count
    has_custom_backward: bool
    compiled: dict[Present | None, Compiled] = field(default_factory=dict)
    """The plans so far. Forward's is under None."""

    def activation_bytes(self, bindings: Bindings) -> int:
        """Of what forward saves, but for the tensors whose sizes depend on data."""
        saved = self.forward.get().outputs[self.signature.results :]
        known = (x.type for x in saved if x.node and all(symbol in bindings for symbol in symbols_in(x.type.shape)))
        return sum(math.prod(evaluate(size, bindings) for size in x.shape) * x.dtype.itemsize for x in known)


def trace_program(module: fx.GraphModule, inputs: Sequence[Any], pipeline: Pipeline, entry: Entry) -> Program:
    joint, signature, convention = tracing.trace(module, inputs, pipeline.overrides(), decompositions())
    if signature.mutated and share_memory(inputs):
        entry.give_up("it changes an input in place, and AOTAutograd guards on how inputs overlap")
    operations = operations_of(joint.nodes)
    forward, backward = pipeline.split(joint, signature)
    if any(node.op is SUBGRAPH for node in backward.graph.nodes):
        entry.give_up("its backward runs a symbolic_override, which only this process could lower")
    return Program(
        signature,
        convention,
        _obstacle_to_replay(joint),
        Deferred(forward),
        Deferred(backward),
        list(readings(forward.inputs).values()),
        inner_uses(forward, signature),
        backward.saving,
        gradient_stages(forward, backward, signature, pipeline.backend.least_stage_bytes),
        operations,
        may_have_custom_backward(module),
    )


def _obstacle_to_replay(joint: Graph) -> str | None:
    if any(node.ordered and node.outputs != (None,) and not node.binds for node in joint.nodes):
        return "draws random numbers, as dropout does"
    return "may use a gradient from register_gradient" if user_gradients() else None
