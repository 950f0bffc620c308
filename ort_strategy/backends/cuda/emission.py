"""Turns a run of lowered nodes into a model. Importing `onnx` is slow, so it waits until one is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from ort_strategy.backends.cuda.cuda_graphs import can_replay
from ort_strategy.backends.cuda.gpu import Gpu
from ort_strategy.backends.cuda.model import ProviderModel
from ort_strategy.ir import SOURCES, Node, Value, layout_of, values_in


@dataclass(frozen=True)
class ProviderEmitter:
    gpu: Gpu
    holds_inputs = False

    def emit(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[ProviderModel, Sequence[Value]]:
        from ort_strategy.backends.cuda.graph import ProviderGraph

        read = dict.fromkeys(layout_of(value).base for node in nodes for value in node.inputs)
        made = set(values_in([node.outputs for node in nodes]))
        inputs = [value for value in read if value not in made and value.op not in SOURCES]
        graph = ProviderGraph({*read, *outputs})
        graph.exchange("Arguments", [], inputs)
        for node in nodes:
            graph.write(node)
        graph.exchange("Results", outputs, [])
        is_replayable = can_replay(nodes, self.gpu.device)
        return ProviderModel(graph.finish(), self.gpu, tuple(graph.records), tuple(graph.calls), is_replayable), inputs
