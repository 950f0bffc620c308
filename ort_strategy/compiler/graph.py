"""Compiles one Dynamo graph into a function that runs it on ONNX Runtime."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ort_strategy.compiler import pipeline
from ort_strategy.compiler.capture import aot
from ort_strategy.compiler.capture.function import Runner
from ort_strategy.compiler.capture.replay import Replay
from ort_strategy.compiler.capture.watches import inner_uses
from ort_strategy.compiler.fallbacks import record_device_without_provider, record_fallbacks
from ort_strategy.compiler.partition import Backward, partition
from ort_strategy.compiler.saving import save_models
from ort_strategy.compiler.specialisation import specialise
from ort_strategy.compiler.stored_images import save_channels_last
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph
from ort_strategy.ledger import Export, Fallback
from ort_strategy.options import Options
from ort_strategy.runtime.comparison import ComparedExecutor
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.sizes import readings
from ort_strategy.runtime.target import Target, UnsupportedDevice
from ort_strategy.symbolics.registry import user_gradients


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, export: Export
) -> Callable[..., Any]:
    """A function that behaves as `module` does. What ran where, and how long this took, goes into `export`."""
    with _timed(export):
        try:
            target = Target.of(_device_of(example_inputs))
            pipeline.simplify(module, options, target)
            overrides = pipeline.overrides(options, target)
            joint, signature, convention = aot.trace(module, example_inputs, overrides, pipeline.decompositions())
        except UnsupportedError as error:
            return _leave_in_torch(module, error, options, export)

        pipeline.rewrite(joint, pipeline.JOINT_REWRITES, target)
        forward, backward = partition(joint, signature, fuses=target.kernels is not None)
        save_channels_last(forward, backward, target)
        plans = _Plans(backward, target, options, export)
        runner = Runner(
            signature,
            symbols=list(readings(forward.inputs).values()),
            aliases=convention.aliases,
            inner_uses=inner_uses(forward, signature),
            forward=plans.load(forward, "forward"),
            backward_for=plans.backward_for,
            replay=Replay(module, signature, _obstacle_to_replay(joint)),
        )
        return convention.wrap(runner.train if convention.has_backward else runner.infer)


class _Plans:
    """Compiles and loads the plans of one graph. A backward is compiled when it is first needed."""

    def __init__(self, backward: Backward, target: Target, options: Options, export: Export) -> None:
        self._backward, self._target, self._options, self._export = backward, target, options, export
        self._backwards: dict[tuple[bool, ...], Executor] = {}
        self._lock = threading.Lock()

    def backward_for(self, present: tuple[bool, ...]) -> Executor:
        if present not in self._backwards:
            with self._lock, _timed(self._export):
                if present not in self._backwards:
                    graph = specialise(self._backward, present)
                    pipeline.rewrite(graph, pipeline.BACKWARD_REWRITES, self._target)
                    name = f"backward{len(self._backwards) or ''}"
                    self._backwards[present] = self.load(graph, name, self._backward.activations)
        return self._backwards[present]

    def load(self, graph: Graph, name: str, activations: Collection[int] = ()) -> Executor:
        compiled = pipeline.compile_plan(graph, self._target, activations)
        if self._options.save_onnx:
            save_models(compiled.plan, self._options.save_onnx, f"{self._export.name}_{name}")
        try:
            executor = self._executor(compiled)
        except UnsupportedError as error:
            # It accepted each operator alone, so none can be singled out.
            compiled = pipeline.compile_plan(graph, self._target, activations, refusal=str(error))
            executor = self._executor(compiled)
        record_fallbacks(compiled.census.fallbacks, self._options, self._export)
        self._export.ort_nodes += compiled.census.ort_nodes
        self._export.torch_nodes += len(compiled.census.fallbacks)
        return executor

    def _executor(self, compiled: pipeline.Compiled) -> Executor:
        if compiled.reference is None:
            return Executor(compiled.plan, self._options.skip_check)
        on_difference = functools.partial(self._record_difference, compiled.census.ort_nodes)
        return ComparedExecutor(compiled.plan, self._options.skip_check, compiled.reference, on_difference)

    def _record_difference(self, nodes: int, difference: str) -> None:
        fallback = Fallback("the whole graph", f"on its first call, {difference}", self._export.region)
        record_fallbacks([fallback], self._options, self._export)
        self._export.ort_nodes -= nodes
        self._export.torch_nodes += nodes


def _device_of(inputs: Sequence[Any]) -> torch.device:
    """A graph that works on an accelerator may still take a few CPU tensors."""
    devices = (x.device for x in inputs if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _obstacle_to_replay(joint: Graph) -> str | None:
    if any(node.ordered and node.outputs != (None,) and not node.binds for node in joint.nodes):
        return "draws random numbers, as dropout does"
    return "may use a gradient from register_gradient" if user_gradients() else None


def _leave_in_torch(
    module: fx.GraphModule, why: UnsupportedError, options: Options, export: Export
) -> Callable[..., Any]:
    if user_gradients():
        raise UnsupportedError(f"A graph cannot be exported, and torch would ignore register_gradient: {why}") from why
    if isinstance(why, UnsupportedDevice):
        record_device_without_provider(str(why), options, export)
    else:
        record_fallbacks([Fallback("the whole graph", str(why), export.region)], options, export)
    export.torch_nodes += sum(node.op.startswith("call_") for node in module.graph.nodes)
    return module.forward


@contextlib.contextmanager
def _timed(export: Export) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        export.seconds += time.perf_counter() - start
