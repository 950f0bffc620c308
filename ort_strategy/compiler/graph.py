"""Compiles one Dynamo graph into a function that runs it on ONNX Runtime."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ort_strategy import backends
from ort_strategy.aot.checkpoints import as_in_eager, mend_checkpoints
from ort_strategy.call_stack import in_one_chunk
from ort_strategy.compiler.cache.entry import Entry, Location
from ort_strategy.compiler.cache.key import Dependencies
from ort_strategy.compiler.cache.pickling import Deferred
from ort_strategy.compiler.dumps import IRWriter
from ort_strategy.compiler.eager import EagerGraph
from ort_strategy.compiler.overlap import unless_overlapping
from ort_strategy.compiler.pipeline import Pipeline
from ort_strategy.compiler.plans import Plans, timed
from ort_strategy.compiler.program import Program, trace_program
from ort_strategy.debug import DebugOptions
from ort_strategy.diagnostics.fallbacks import record_device_without_provider, record_fallbacks
from ort_strategy.diagnostics.statistics import Export, Fallback
from ort_strategy.errors import UnsupportedDevice, UnsupportedError
from ort_strategy.ops.registrations import user_gradients
from ort_strategy.options import Options
from ort_strategy.runtime.assumed_globals import Global
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.function import Runner, is_dead_wrapper, unwrapping_dead_wrappers
from ort_strategy.runtime.replay import Replay
from ort_strategy.torch_compat.shapes import traced_sizes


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
    takes_dead_wrappers: bool
    assumed_globals: Sequence[Global]


@in_one_chunk
def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    debug: DebugOptions,
    export: Export,
    assumed_globals: Sequence[Global] = (),
) -> tuple[Callable[..., Any], Binding | None]:
    """A function that behaves as `module` does. What ran where, and how long this took, goes into `export`."""
    with timed(export), contextlib.ExitStack() as stack:
        try:
            device = backends.device_of(example_inputs)
            pipeline = Pipeline(backends.backend_for(device), options, IRWriter(options.save_ir, export.name))
            pipeline.simplify(module)
            entry = Entry(options, pipeline.backend)
            entry.describe(module, example_inputs)
            stack.enter_context(entry.ahead_of_other_processes())
            program, export.cached = entry.find_or_trace(lambda: trace_program(module, example_inputs, pipeline, entry))
        except UnsupportedError as error:
            return _leave_in_torch(module, error, options, export), None

        plans = Plans(program, entry, pipeline, debug, export)
        forward, eager = plans.forward(traced_sizes()), EagerGraph(Deferred(module))
        binding = Binding(
            device,
            entry.location,
            entry.dependencies,
            eager,
            Replay(module, eager, program.signature, program.obstacle_to_replay),
            strided=[i for i, x in enumerate(example_inputs) if getattr(x, "layout", None) is torch.strided],
            changed=program.convention.changed_inputs(example_inputs),
            activations=program.convention.activations(example_inputs),
            takes_dead_wrappers=any(map(is_dead_wrapper, example_inputs)),
            assumed_globals=assumed_globals,
        )
        mend_checkpoints(module)
        return _function(program, plans, forward, binding, export), binding


def load_graph(binding: Binding, options: Options, debug: DebugOptions, export: Export) -> Callable[..., Any] | None:
    """What `compile_graph` gave in another process, if the cache has it and it would still be the same."""
    with timed(export):
        pipeline = Pipeline(backends.backend_for(binding.device), options, IRWriter(None, export.name))
        entry = Entry(options, pipeline.backend)
        if not (binding.location and binding.dependencies and entry.open(binding.location, binding.dependencies)):
            return None
        if (program := entry.read()) is None:
            return None
        plans, export.cached = Plans(program, entry, pipeline, debug, export), True
        return _function(program, plans, plans.forward(), binding, export)


def _function(
    program: Program, plans: Plans, forward: Executor, binding: Binding, export: Export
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
    return unwrapping_dead_wrappers(function) if binding.takes_dead_wrappers else function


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
