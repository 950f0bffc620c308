"""The plans of one program: each is compiled or read from the cache, and then loaded."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

from ort_strategy.call_stack import in_one_chunk
from ort_strategy.compiler.cache.entry import Entry
from ort_strategy.compiler.dumps import save_models
from ort_strategy.compiler.pipeline import Compiled, Pipeline
from ort_strategy.compiler.program import Present, Program
from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics.arithmetic import GraphArithmetic
from ort_strategy.diagnostics.fallbacks import record_fallbacks
from ort_strategy.diagnostics.progress import announced
from ort_strategy.diagnostics.statistics import Export, Fallback, active_statistics
from ort_strategy.errors import UnsupportedError
from ort_strategy.garbage import collections_postponed
from ort_strategy.runtime.arena import shrink_arena
from ort_strategy.runtime.comparison import ComparedExecutor
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.prefaulting import start_prefaulting, stop_prefaulting
from ort_strategy.runtime.sizes import Bindings


class Plans:
    """Compiles and loads the plans of one graph. A backward is compiled when it is first needed."""

    def __init__(self, program: Program, entry: Entry, pipeline: Pipeline, debug: DebugOptions, export: Export) -> None:
        self._program, self._entry, self._pipeline, self._export = program, entry, pipeline, export
        self._options, self._debug = pipeline.options, debug
        self._backwards: dict[Present, Executor] = {}
        self._lock = threading.Lock()
        self.arithmetic = GraphArithmetic(program.operations)
        self._statistics = active_statistics.get()

    def forward(self, bindings: Bindings | None = None) -> Executor:
        """`bindings` are those of the call that is waiting for it."""
        program, is_prefaulting = self._program, False
        if program.convention.has_backward and self._pipeline.backend.device.type == "cpu":
            size = program.activation_bytes(bindings) if bindings is not None and None not in program.compiled else 0
            is_prefaulting = start_prefaulting(size)
        is_wholly_on_ort = False
        try:
            executor = self._load(None, "forward")
            is_wholly_on_ort = not self._export.torch_nodes
        finally:
            if is_prefaulting and not is_wholly_on_ort:  # torch allocates its operators' results itself.
                stop_prefaulting()
                shrink_arena()
        return executor

    def backward_for(self, present: Present) -> Executor:
        if present not in self._backwards:
            with (
                self._lock,
                collections_postponed(),
                timed(self._export),
                warnings_as_set_by(self._debug),
                announced(self._statistics, "a backward pass"),
                self._entry.ahead_of_other_processes(),
            ):
                if present not in self._program.compiled and (stored := self._entry.read()):
                    self._program.compiled.update(stored.compiled)  # Another rank may have compiled it by now.
                if present not in self._backwards:
                    self._backwards[present] = self._load(present, f"backward{len(self._backwards) or ''}")
        return self._backwards[present]

    @in_one_chunk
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
        stages = () if present is None else self._program.stages
        if compiled.reference is None:
            before_backward = present is None and self._program.convention.has_backward
            return Executor(compiled.plan, self._options, before_backward=before_backward, stages=stages)
        on_difference = functools.partial(self._record_difference, compiled.placement.ort_nodes)
        return ComparedExecutor(compiled.plan, self._options, compiled.reference, on_difference, stages)

    def _record_difference(self, nodes: int, difference: str) -> None:
        fallback = Fallback("the whole graph", f"on its first call, {difference}", self._export.region)
        record_fallbacks([fallback], self._options, self._export)
        self.arithmetic.in_torch = {"all": self.arithmetic.total}
        self._export.ort_nodes -= nodes
        self._export.torch_nodes += nodes


@contextlib.contextmanager
def timed(export: Export) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        export.seconds += time.perf_counter() - start
