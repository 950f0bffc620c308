"""The weights of copied blocks become inputs of the graph without Dynamo's building them, which is slow."""

import functools
import re
from dataclasses import replace
from typing import Any

from torch import fx, nn
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import GraphArg, VariableBuilder
from torch._guards import Source

from ort_strategy.torch_compat.shapes import layout_expressions


class UnbuiltWeights:
    """Each has a placeholder and a guard, but no variable. It shares the example of its like in the traced block.

    So examples do not show whether it shares memory. Each call checks that, if the graph changes an input.
    """

    def __init__(self) -> None:
        self._placeholders: dict[int, fx.Node] = {}

    def placeholder(self, tx: Any, source: Source, tensor: Any, like: fx.Node) -> fx.Node:
        """For a block's own tensor, which Dynamo does build unless it is a plain weight that the frame has not met.

        `like` is the placeholder of a tensor for which a guard finds the same type and flags.
        """
        output, traced = tx.output, like.meta["grapharg"]
        is_met = (
            id(tensor) in self._placeholders or tensor in output.side_effects or source in output.input_source_to_var
        )
        is_plain = type(tensor) is nn.Parameter and not tensor._is_view()
        if is_met or not is_plain or layout_expressions(tensor) != layout_expressions(traced.example):
            return VariableBuilder(tx, source)(tensor).as_proxy().node
        return self._placeholders.setdefault(id(tensor), _add_input(output, source, tensor, traced))

    def note_built(self, builder: VariableBuilder, weight: nn.Parameter, variable: Any) -> None:
        """Its blocks then read Dynamo's input. If that has another name, a guard ties the two."""
        if (placeholder := self._placeholders.get(id(weight))) is None or variable.as_proxy().node.op != "placeholder":
            return
        source = placeholder.meta["grapharg"].source
        if source != builder.source:
            same_object = functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=builder.source)
            builder.tx.output.guards.add(source.make_guard(same_object))
        placeholder.replace_all_uses_with(variable.as_proxy().node)


def _add_input(output: Any, source: Source, weight: nn.Parameter, like: Any) -> fx.Node:
    name, contexts = re.sub(r"[^a-zA-Z0-9]+", "_", source.name), output.tracing_context.tensor_to_context
    node: fx.Node = output.root_tracer.create_graph_input(name, nn.Parameter, like.fake_tensor, source=source).node
    node.meta["grapharg"] = GraphArg(source, weight, False, like.fake_tensor)
    contexts[weight] = replace(contexts[like.example], tensor_source=source)  # It keeps the sizes fixed.
    output.input_source_to_sizes_strides[source] = {"size": weight.size(), "stride": weight.stride()}
    output.guards.add(source.make_guard(GuardBuilder.TENSOR_MATCH), collect_debug_stack=False)
    return node
