"""The backend that Dynamo calls under the package's own capture."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, default_generator, fx, nn

from ort_strategy.compiler.graph import Binding
from ort_strategy.diagnostics.statistics import Export, Statistics
from ort_strategy.dynamo.exporting import Exporter
from ort_strategy.dynamo.guards import adjust_guards
from ort_strategy.ops.registrations import user_gradients, user_symbolics
from ort_strategy.runtime.function import is_eagers_error
from ort_strategy.torch_compat.private import InstructionTranslator
from ort_strategy.torch_compat.shapes import size_hint

_ELEMENTS_WORTH_FUSING = 2**23  # Eager takes several milliseconds to write these.
_COSTLY = re.compile(r"linear|matmul|mm$|conv|einsum|attention|cross_entropy|softmax|lstm|gru|rnn")
_GRAD = re.compile(r"autograd\.grad\b|module: torch\.autograd, qualname: grad\b")

StoredGraph = Binding | fx.GraphModule
"""What another process needs of a graph: one that was exported, or one that was left in torch."""


class RunInPython(BaseException):
    """The graph of a whole call met an error that eager would raise too. Nothing of the call has had an effect yet.

    Run in Python, the call does all that comes before the error, and any `except` or `finally` of its own.
    """


def _else_in_python(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        generator = default_generator.get_state()
        try:
            return compiled(*arguments)
        except Exception as error:
            if is_eagers_error(error):
                default_generator.set_state(generator)
                raise RunInPython from None
            raise

    return run


class FrameBackend:
    """Dynamo keeps this with each graph, so it must not lead back to the model or the converter."""

    def __init__(self, exporter: Exporter, statistics: Statistics) -> None:
        self.exporter = exporter
        self.statistics = statistics
        self.region = ""
        self.cause = ""
        self.is_whole_call = self.is_fragment = False
        self.ends_at_grad = False
        """Whether the graph break after it is at `autograd.grad`, which may want a value from inside the graph."""
        self.hidden_subclasses: Collection[type] = ()
        self.exports: list[Export] = []
        self.graphs: list[StoredGraph | None] = []
        """Those of the frame that is being converted, or None for one that cannot be stored."""

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        output = InstructionTranslator.current_tx().output
        self.ends_at_grad = _GRAD.search(output.compile_subgraph_reason.reason) is not None
        if self.ends_at_grad or (self.is_fragment and not _is_worth_exporting(gm, example_inputs)):
            self.graphs.append(None if self.ends_at_grad else gm)
            return self.exporter.leave_in_torch(gm)
        compiled, export, binding = self.exporter.export(gm, example_inputs, self.region, self.cause)
        self._add(export)
        self.graphs.append(binding)
        compiled = _else_in_python(compiled) if self.is_whole_call else compiled
        has_subclass = any(type(x) in self.hidden_subclasses for x in example_inputs)
        return self.exporter.for_subclasses(gm, compiled, export) if has_subclass else compiled

    def guard_frame_without_graph(self) -> None:
        """Dynamo calls no backend for one, but still takes over its changes to Python's objects."""
        if not self.graphs:
            adjust_guards(self.exporter.options.skip_check)

    def load(self, graph: StoredGraph) -> Callable[..., Any] | None:
        """The graph of a frame that another process has converted."""
        if isinstance(graph, fx.GraphModule):
            return graph.forward
        compiled, export = self.exporter.load(graph, self.region, self.cause)
        if compiled is None:
            return None
        self._add(export)
        return _else_in_python(compiled) if self.is_whole_call else compiled

    def _add(self, export: Export) -> None:
        self.statistics.add_export(export)
        self.exports.append(export)


def _is_worth_exporting(fragment: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Cheap operators on small tensors, between two graph breaks, would never win back the time of an export."""
    calls = [node for node in fragment.graph.nodes if node.op.startswith("call_")]
    if any(isinstance(x, nn.Parameter) for x in inputs) or sum(map(_elements_written, calls)) >= _ELEMENTS_WORTH_FUSING:
        return True
    has_subgraphs = next(fragment.children(), None) is not None
    is_redefined = user_symbolics() or user_gradients() or any(map(_is_users, calls))
    return bool(has_subgraphs or is_redefined or any(_COSTLY.search(_name_of(node.target)) for node in calls))


def _elements_written(node: fx.Node) -> int:
    result = node.meta.get("example_value")
    return math.prod(map(size_hint, result.shape)) if isinstance(result, Tensor) and not result._is_view() else 0


def _name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target))


def _is_users(node: fx.Node) -> bool:
    """Whether it calls a function that Dynamo was told to leave whole, as for `symbolic_override`."""
    stock = ("torch", "_operator", "builtins", "math", "None")
    return node.op == "call_function" and str(getattr(node.target, "__module__", None)).partition(".")[0] not in stock
