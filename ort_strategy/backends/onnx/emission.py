"""Turns a run of lowered nodes into a model. Importing `onnx` is slow, so it waits until one is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ort_strategy.backends.onnx.model import OnnxModel
from ort_strategy.ir import Node, Value
from ort_strategy.runtime.providers import Provider


@dataclass(frozen=True)
class OnnxEmitter:
    device: torch.device
    provider: Provider
    declares_shapes: bool = True
    holds_inputs = True

    def emit(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[OnnxModel, Sequence[Value]]:
        from ort_strategy.backends.onnx.graph import OnnxGraph

        graph = OnnxGraph()
        for node in nodes:
            graph.write(node)
        prepared = self.provider.prepare(graph.finish(outputs, self.declares_shapes), torch.get_num_threads())
        counts = graph.counts() if self.provider.most_elements < math.inf else ()
        model = OnnxModel(prepared, self.device, self.provider, tuple(graph.feeds), tuple(graph.calls), counts)
        return model, graph.inputs
