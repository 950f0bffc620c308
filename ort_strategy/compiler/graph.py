"""Compiles one Dynamo graph into a function that runs it on ONNX Runtime."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ort_strategy.compiler import pipeline
from ort_strategy.compiler.cache.entry import Entry
from ort_strategy.compiler.capture import aot
from ort_strategy.compiler.capture.checkpoints import as_in_eager
from ort_strategy.compiler.capture.function import Runner, unwrapping_leftovers
from ort_strategy.compiler.capture.identity import share_memory
from ort_strategy.compiler.capture.progress import announced
from ort_strategy.compiler.capture.replay import Replay
from ort_strategy.compiler.capture.watches import inner_uses
from ort_strategy.compiler.fallbacks import record_device_without_provider, record_fallbacks
from ort_strategy.compiler.partition import Backward, partition
from ort_strategy.compiler.rewrites.subgraphs import SUBGRAPH
from ort_strategy.compiler.saving import save_models
from ort_strategy.compiler.specialisation import specialise
from ort_strategy.compiler.stored_images import save_channels_last
from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph
from ort_strategy.ledger import Export, Fallback, active_ledger
from ort_strategy.options import Options
from ort_strategy.runtime.comparison import ComparedExecutor
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.sizes import readings
from ort_strategy.runtime.target import Target, UnsupportedDevice
from ort_strategy.symbolics.registry import user_gradients

Present = tuple[bool, ...]
"""Which of the differentiable results have a gradient."""


@dataclass(frozen=True)
class Program:
    """All that is known of a graph once it is traced. The disk cache pickles this."""

    signature: aot.Signature
    convention: aot.Convention
    obstacle_to_replay: str | None
    forward: Graph
    backward: Backward
    compiled: dict[Present | None, pipeline.Compiled] = field(default_factory=dict)
    """The plans so far. Forward's is under None."""


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, debug: DebugOptions, export: Export
) -> Callable[..., Any]:
    """A function that behaves as `module` does. What ran where, and how long this took, goes into `export`."""
    with _timed(export):
        try:
            target = Target.of(_device_of(example_inputs))
            pipeline.simplify(module, options, target)
            entry = Entry(options, target)
            trace = functools.partial(_trace, module, example_inputs, options, target, entry)
            program, export.cached = entry.find_or_trace(module, example_inputs, trace)
        except UnsupportedError as error:
            return _leave_in_torch(module, error, options, export)

        plans = _Plans(program, entry, target, options, debug, export)
        runner = Runner(
            program.signature,
            symbols=list(readings(program.forward.inputs).values()),
            aliases=program.convention.aliases,
            inner_uses=inner_uses(program.forward, program.signature),
            forward=plans.forward(),
            backward_for=plans.backward_for,
            replay=Replay(module, program.signature, program.obstacle_to_replay),
        )
        function = program.convention.wrap(runner.train if program.convention.has_backward else runner.infer)
        return unwrapping_leftovers(function, example_inputs)


def _trace(module: fx.GraphModule, inputs: Sequence[Any], options: Options, target: Target, entry: Entry) -> Program:
    overrides = pipeline.overrides(options, target)
    joint, signature, convention = aot.trace(module, inputs, overrides, pipeline.decompositions())
    if signature.mutated and share_memory(inputs):
        entry.give_up("it changes an input in place, and AOTAutograd guards on how inputs overlap")
    pipeline.rewrite(joint, pipeline.JOINT_REWRITES, target)
    forward, backward = partition(joint, signature, fuses=target.kernels is not None, budget=options.memory_budget)
    save_channels_last(forward, backward, target)
    if any(node.op is SUBGRAPH for node in backward.graph.nodes):
        entry.give_up("its backward runs a symbolic_override, which only this process could lower")
    return Program(signature, convention, _obstacle_to_replay(joint), forward, backward)


class _Plans:
    """Compiles and loads the plans of one graph. A backward is compiled when it is first needed."""

    def __init__(
        self, program: Program, entry: Entry, target: Target, options: Options, debug: DebugOptions, export: Export
    ) -> None:
        self._program, self._entry, self._target, self._options, self._export = program, entry, target, options, export
        self._debug = debug
        self._backwards: dict[Present, Executor] = {}
        self._lock = threading.Lock()
        self._ledger = active_ledger.get()

    def forward(self) -> Executor:
        return self._load(None, "forward")

    def backward_for(self, present: Present) -> Executor:
        if present not in self._backwards:
            with (
                self._lock,
                _timed(self._export),
                warnings_as_set_by(self._debug),
                announced(self._ledger, "a backward pass"),
            ):
                if present not in self._backwards:
                    self._backwards[present] = self._load(present, f"backward{len(self._backwards) or ''}")
        return self._backwards[present]

    def _load(self, present: Present | None, name: str) -> Executor:
        known = self._program.compiled.get(present)
        compiled = known or self._compile(present)
        if self._options.save_onnx:
            save_models(compiled.plan, self._options.save_onnx, f"{self._export.name}_{name}")
        try:
            executor = self._executor(compiled, present)
        except UnsupportedError as error:
            # It accepted each operator alone, so none can be singled out.
            self._entry.give_up(error)
            compiled = self._compile(present, refusal=str(error))
            executor = self._executor(compiled, present)
        else:
            if not known:
                self._program.compiled[present] = compiled
                self._entry.store(self._program)
        record_fallbacks(compiled.census.fallbacks, self._options, self._export)
        self._export.ort_nodes += compiled.census.ort_nodes
        self._export.torch_nodes += len(compiled.census.fallbacks)
        return executor

    def _compile(self, present: Present | None, refusal: str | None = None) -> pipeline.Compiled:
        if present is None:
            return pipeline.compile_plan(self._program.forward, self._target, refusal=refusal)
        graph = specialise(self._program.backward, present)
        pipeline.rewrite(graph, pipeline.BACKWARD_REWRITES, self._target)
        return pipeline.compile_plan(graph, self._target, self._program.backward.activations, refusal)

    def _executor(self, compiled: pipeline.Compiled, present: Present | None) -> Executor:
        if compiled.reference is None:
            before_backward = present is None and self._program.convention.has_backward
            return Executor(compiled.plan, self._options.skip_check, before_backward=before_backward)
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
    return as_in_eager(module)


@contextlib.contextmanager
def _timed(export: Export) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        export.seconds += time.perf_counter() - start
