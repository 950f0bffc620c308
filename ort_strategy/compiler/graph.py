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

from ort_strategy import backends
from ort_strategy.aot import tracing
from ort_strategy.aot.checkpoints import as_in_eager, mend_checkpoints
from ort_strategy.compiler.cache.description import share_memory
from ort_strategy.compiler.cache.entry import Entry, Location
from ort_strategy.compiler.cache.key import Dependencies
from ort_strategy.compiler.cache.pickling import Deferred
from ort_strategy.compiler.eager import EagerGraph
from ort_strategy.compiler.garbage import collections_postponed
from ort_strategy.compiler.overlap import unless_overlapping
from ort_strategy.compiler.pipeline import Compiled, Pipeline, decompositions
from ort_strategy.compiler.saving import IRWriter, save_models
from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics.arithmetic import Count, GraphArithmetic
from ort_strategy.diagnostics.fallbacks import record_device_without_provider, record_fallbacks
from ort_strategy.diagnostics.progress import announced
from ort_strategy.diagnostics.statistics import Export, Fallback, active_statistics
from ort_strategy.errors import UnsupportedDevice, UnsupportedError
from ort_strategy.ir import Graph, Signature
from ort_strategy.ir.arithmetic import operations_of
from ort_strategy.ops.registry import user_gradients
from ort_strategy.options import Options
from ort_strategy.passes.gradients import may_have_custom_backward
from ort_strategy.passes.partition import Backward
from ort_strategy.passes.stages import gradient_stages
from ort_strategy.passes.subgraphs import SUBGRAPH
from ort_strategy.runtime.assumed_globals import Global
from ort_strategy.runtime.comparison import ComparedExecutor
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.function import Runner, is_leftover, unwrapping_leftovers
from ort_strategy.runtime.gradient_hooks import InnerUses, inner_uses
from ort_strategy.runtime.plan import Stage
from ort_strategy.runtime.replay import Replay
from ort_strategy.runtime.saving import Saving
from ort_strategy.runtime.sizes import Reading, readings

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


@dataclass(frozen=True)
class Binding:
    """What ties a program to one of Dynamo's graphs. With it, the program can be loaded where nothing was traced."""

    device: torch.device
    location: Location | None
    """Of the program in the cache."""
    dependencies: Dependencies | None
    eager: EagerGraph
    replay: Replay
    strided: list[int]
    """Positions among the inputs, as are the next two."""
    changed: list[int]
    activations: list[int]
    takes_leftovers: bool
    assumed_globals: Sequence[Global]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    debug: DebugOptions,
    export: Export,
    assumed_globals: Sequence[Global] = (),
) -> tuple[Callable[..., Any], Binding | None]:
    """A function that behaves as `module` does. What ran where, and how long this took, goes into `export`."""
    with _timed(export), contextlib.ExitStack() as stack:
        try:
            device = backends.device_of(example_inputs)
            pipeline = Pipeline(backends.backend_for(device), options, IRWriter(options.save_ir, export.name))
            pipeline.simplify(module)
            entry = Entry(options, pipeline.backend)
            entry.describe(module, example_inputs)
            stack.enter_context(entry.ahead_of_other_processes())
            program, export.cached = entry.find_or_trace(lambda: _trace(module, example_inputs, pipeline, entry))
        except UnsupportedError as error:
            return _leave_in_torch(module, error, options, export), None

        plans = _Plans(program, entry, pipeline, debug, export)
        forward, eager = plans.forward(), EagerGraph(Deferred(module))
        binding = Binding(
            device,
            entry.location,
            entry.dependencies,
            eager,
            Replay(module, eager, program.signature, program.obstacle_to_replay),
            strided=[i for i, x in enumerate(example_inputs) if getattr(x, "layout", None) is torch.strided],
            changed=program.convention.changed_inputs(example_inputs),
            activations=program.convention.activations(example_inputs),
            takes_leftovers=any(map(is_leftover, example_inputs)),
            assumed_globals=assumed_globals,
        )
        mend_checkpoints(module)
        return _function(program, plans, forward, binding, export), binding


def load_graph(binding: Binding, options: Options, debug: DebugOptions, export: Export) -> Callable[..., Any] | None:
    """What `compile_graph` gave in another process, if the cache has it and it would still be the same."""
    with _timed(export):
        pipeline = Pipeline(backends.backend_for(binding.device), options, IRWriter(None, export.name))
        entry = Entry(options, pipeline.backend)
        if not (binding.location and binding.dependencies and entry.open(binding.location, binding.dependencies)):
            return None
        if (program := entry.read()) is None:
            return None
        plans, export.cached = _Plans(program, entry, pipeline, debug, export), True
        return _function(program, plans, plans.forward(), binding, export)


def _function(
    program: Program, plans: "_Plans", forward: Executor, binding: Binding, export: Export
) -> Callable[..., Any]:
    runner = Runner(
        program.signature,
        symbols=program.symbols,
        aliases=program.convention.aliases,
        activations=binding.activations,
        inner_uses=program.inner_uses,
        saving=program.saving,
        stages=program.stages,
        forward=forward,
        backward_for=plans.backward_for,
        arithmetic=plans.arithmetic,
        replay=binding.replay,
        assumed_globals=binding.assumed_globals,
    )
    function = program.convention.wrap(runner.train if program.convention.has_backward else runner.infer)
    if binding.changed:
        function = unless_overlapping(function, binding.eager, binding.strided, binding.changed, export)
    return unwrapping_leftovers(function) if binding.takes_leftovers else function


def _trace(module: fx.GraphModule, inputs: Sequence[Any], pipeline: Pipeline, entry: Entry) -> Program:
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
        gradient_stages(forward, backward, signature) if pipeline.backend.has_stages else [],
        operations,
        may_have_custom_backward(module),
    )


class _Plans:
    """Compiles and loads the plans of one graph. A backward is compiled when it is first needed."""

    def __init__(self, program: Program, entry: Entry, pipeline: Pipeline, debug: DebugOptions, export: Export) -> None:
        self._program, self._entry, self._pipeline, self._export = program, entry, pipeline, export
        self._options, self._debug = pipeline.options, debug
        self._backwards: dict[Present, Executor] = {}
        self._lock = threading.Lock()
        self.arithmetic = GraphArithmetic(program.operations)
        self._statistics = active_statistics.get()

    def forward(self) -> Executor:
        return self._load(None, "forward")

    def backward_for(self, present: Present) -> Executor:
        if present not in self._backwards:
            with (
                self._lock,
                collections_postponed(),
                _timed(self._export),
                warnings_as_set_by(self._debug),
                announced(self._statistics, "a backward pass"),
                self._entry.ahead_of_other_processes(),
            ):
                if present not in self._program.compiled and (stored := self._entry.read()):
                    self._program.compiled.update(stored.compiled)  # Another rank may have compiled it by now.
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
                (self._program.forward if present is None else self._program.backward).compact()
        record_fallbacks(compiled.placement.fallbacks, self._options, self._export)
        self.arithmetic.in_torch["backward" if present else "forward"] = compiled.placement.operations_in_torch
        self._export.ort_nodes += compiled.placement.ort_nodes
        self._export.torch_nodes += len(compiled.placement.fallbacks)
        return executor

    def _compile(self, present: Present | None, refusal: str | None = None) -> Compiled:
        if present is None:
            results = None if self._program.has_custom_backward else self._program.signature.results
            return self._pipeline.compile_forward(self._program.forward.get(), results, refusal)
        return self._pipeline.compile_backward(self._program.backward.get(), present, refusal)

    def _executor(self, compiled: Compiled, present: Present | None) -> Executor:
        if compiled.reference is None:
            before_backward = present is None and self._program.convention.has_backward
            stages = () if present is None else self._program.stages
            return Executor(compiled.plan, self._options, before_backward=before_backward, stages=stages)
        on_difference = functools.partial(self._record_difference, compiled.placement.ort_nodes)
        return ComparedExecutor(compiled.plan, self._options, compiled.reference, on_difference)

    def _record_difference(self, nodes: int, difference: str) -> None:
        fallback = Fallback("the whole graph", f"on its first call, {difference}", self._export.region)
        record_fallbacks([fallback], self._options, self._export)
        self.arithmetic.in_torch = {"all": self.arithmetic.total}
        self._export.ort_nodes -= nodes
        self._export.torch_nodes += nodes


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
