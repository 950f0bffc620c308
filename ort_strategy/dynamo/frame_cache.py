"""Keeps what Dynamo makes of a frame on disk, so that another process need not trace it.

An entry has Dynamo's code and guards, and a digest of the facts that those found. It serves a frame whose facts are the
same. Its guards are then built anew on that frame's objects.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType, MethodType
from typing import Any

from torch import fx, nn

from ort_strategy.compiler.cache import pickling
from ort_strategy.compiler.cache.description import describe_graph
from ort_strategy.compiler.cache.fingerprint import fingerprint
from ort_strategy.compiler.cache.identities import Identities
from ort_strategy.compiler.cache.key import circumstances
from ort_strategy.compiler.cache.store import Store, failure_reported_to, log
from ort_strategy.compiler.graph import Binding
from ort_strategy.diagnostics.statistics import Remark
from ort_strategy.dynamo.causes import failure_to_trace
from ort_strategy.dynamo.entry_frames import called_module, is_entry, target_of
from ort_strategy.dynamo.frame_backend import StoredGraph
from ort_strategy.dynamo.guards import OWN_READERS, guard_global_state
from ort_strategy.dynamo.settings import SeenSizes, switches
from ort_strategy.dynamo.sizes import tensors_of
from ort_strategy.errors import Uncacheable
from ort_strategy.options import Options, SkipCheck
from ort_strategy.source_files import is_library
from ort_strategy.torch_compat.attempts import UNTRACEABLE, is_users_error, watching_attempts
from ort_strategy.torch_compat.guard_facts import Same, constant, fact, has_identity, hidden_builtins, which_is_which
from ort_strategy.torch_compat.modules import global_hook_tables, named_tree, owner_of
from ort_strategy.torch_compat.private import GuardedCode, OutputGraph
from ort_strategy.torch_compat.queries import Query, recording_queries
from ort_strategy.torch_compat.resume_functions import Recipes, recording_recipes
from ort_strategy.torch_compat.sources import Values
from ort_strategy.torch_compat.stored_frames import Conversion

_MOST_VARIANTS_TRIED = 8
_FEW_ELEMENTS = 2**16


class KnownBreak(Exception):
    """Dynamo has given up on a frame like this one."""

    def __init__(self, remark: Remark) -> None:
        self.remark = remark


@dataclass(frozen=True)
class _Entry:
    digest: str
    attempts: list[Conversion]
    """The last is what counts. Only the guards of those before it reach into the code that broke the graph."""
    queries: list[Query]
    outcome: CodeType | Remark
    """The frame's new code, or why it has none."""
    graph: StoredGraph | None
    seen_sizes: dict[Any, Any]


class FrameEntry:
    """The place in the cache of one frame, while it lacks a graph. Whatever goes wrong here is a miss."""

    def __init__(self, frame: Any, options: Options, seen_sizes: SeenSizes, settings: object) -> None:
        """`settings` are the converter's own, which decide where graphs end."""
        self._frame, self._key, self._seen_sizes = frame, "", seen_sizes
        self._queries: list[Query | None] = []
        self._attempts: list[Conversion] = []
        self._last_stop: Exception | None = None
        self._recipes: Recipes = {}
        self._traced: list[CodeType] = []
        # Saved passes need a trace, and neither frozen attributes nor hooks for all modules have guards to compare.
        if not (options.save_ir or SkipCheck.BUILD_GRADIENT in options.skip_check or any(global_hook_tables())):
            with failure_reported_to(self.give_up):
                self._store = Store(options.cache_dir)
                chosen = circumstances(options), options.exclude, switches(), settings
                self._key = fingerprint([chosen, _outline(frame)])

    def ahead_of_other_processes(self) -> contextlib.AbstractContextManager[None]:
        return self._store.ahead_of_other_processes(self._key) if self._key else contextlib.nullcontext()

    def load(self, load_graph: Callable[[StoredGraph], Any], state: dict[str, Any]) -> GuardedCode | None:
        """Raises `KnownBreak`."""
        for pickled in itertools.islice(self._store.variants(self._key) if self._key else (), _MOST_VARIANTS_TRIED):
            try:
                entry: _Entry = pickle.loads(pickled)  # It may name a function that is gone.
                guards = self._guards_if_fit(entry)
                graph = guards and entry.graph and load_graph(entry.graph)
            except Exception as error:  # If it is one that the user should see, tracing meets it again.
                log.info("A cached frame does not fit: %s", error)
                continue
            if guards and (graph or entry.graph is None):
                self._seen_sizes.update(entry.seen_sizes | dict(self._seen_sizes))
                if isinstance(entry.outcome, Remark):
                    raise KnownBreak(entry.outcome)
                return entry.attempts[-1].install(entry.outcome, graph, guards, self._frame, state)
        return None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """While Dynamo traces the frame. If it gives up, that is stored."""
        code = self._frame.f_code
        try:
            with contextlib.ExitStack() as stack:
                if self._key:
                    stack.enter_context(recording_queries(self._queries))
                    stack.enter_context(recording_recipes(code, self._recipes))
                    stack.enter_context(watching_attempts(code, self._end_attempt))
                yield
        except UNTRACEABLE as failure:
            if failure is self._last_stop:
                self.store(failure_to_trace(failure), None)
            raise
        finally:
            self._last_stop = None

    def _end_attempt(self, output: OutputGraph, stop: Exception | None) -> None:
        self._last_stop = stop
        with failure_reported_to(self.give_up):
            if is_users_error(stop):
                raise Uncacheable("it raises an error")
            if self._key:
                self._attempts.append(Conversion.of(output, self._recipes))
                self._traced += output.tracing_context.traced_code

    def store(self, outcome: CodeType | Remark, graph: StoredGraph | None) -> None:
        """Dynamo is done, and the frame has not run yet."""
        if not (self._key and self._attempts):
            return
        with failure_reported_to(self.give_up):
            if None in self._queries:
                raise Uncacheable("Dynamo took the result of a call for a constant")
            place = graph.location if isinstance(graph, Binding) else None
            if isinstance(graph, Binding) and place is None:
                raise Uncacheable("its graph is not cached")
            queries = _distinct(list(filter(None, self._queries)))
            digest, identities = self._digest(self._attempts, queries, graph)
            for traced in self._traced:
                if traced not in identities.codes and not is_library(traced.co_filename):
                    raise Uncacheable(f"no guard leads to the code of {traced.co_qualname}")
            numbers = {id(each): number for number, each in enumerate(identities.classes)}
            attempts = [_with_classes(x, lambda each: numbers.get(id(each), each)) for x in self._attempts]
            pickled = pickling.dumps(_Entry(digest, attempts, queries, outcome, graph, dict(self._seen_sizes)))
            variant = fingerprint([digest, repr([x.assumed_sizes for x in attempts]), place and place.key])[:8]
            self._store.write(self._key, variant, pickle.dumps(pickled))

    def give_up(self, reason: object) -> None:
        log.info("%s will be traced again by the next process: %s", self._frame.f_code.co_qualname, reason)
        self._key = ""

    def _guards_if_fit(self, entry: _Entry) -> Any:
        digest, identities = self._digest(entry.attempts, entry.queries, entry.graph)
        if digest != entry.digest:
            raise Uncacheable("the model, its code or its arguments differ")
        *stopped, last = entry.attempts
        if not all(attempt.fits_tensors(self._frame) for attempt in stopped):
            return None
        if isinstance(entry.outcome, Remark):
            return last.fits_tensors(self._frame)
        return _with_classes(last, lambda x: identities.classes[x] if type(x) is int else x).guard(self._frame)

    def _digest(
        self, attempts: list[Conversion], queries: list[Query], graph: StoredGraph | None
    ) -> tuple[str, Identities]:
        frame, identities = self._frame, Identities()
        facts: list[Any] = [Same(frame.f_code), hidden_builtins(frame.f_globals)]
        for attempt in attempts:
            values = Values(frame.f_locals, frame.f_globals | attempt.globals)
            # The guards with no source are on torch's settings, which the key covers, and on sizes.
            guards = [guard for guard in attempt.guards if guard.name]
            facts += [fact(guard, values, OWN_READERS) for guard in guards]
            facts += [len(values[source]) for source in attempt.key_orders]
            facts.append(which_is_which(filter(has_identity, (values[x.originating_source] for x in guards))))
        answers = [constant(function(*args, **kwargs)) for function, args, kwargs in queries]
        if isinstance(graph, fx.GraphModule):  # Much larger tensors might make it worth exporting.
            elements = sum(x.numel() for x in tensors_of(frame.f_locals))
            facts += [fingerprint(describe_graph(graph)[1]), max(elements, _FEW_ELEMENTS).bit_length()]
        return identities.digest([facts, answers]), identities


def _outline(frame: Any) -> str:
    """Enough of the frame to tell it from most others. It only spares the trying of entries that would not fit."""
    if is_entry(frame.f_code):
        target, module = target_of(frame), called_module(frame)
        function = target.__func__ if type(target) is MethodType else target
        identity = type(target) if isinstance(target, nn.Module) else getattr(function, "__code__", type(function))
    else:
        identity, module = frame.f_code, owner_of(frame.f_locals)
    parts = [(name, type(part).__qualname__, part.training) for name, part in (named_tree(module) if module else ())]
    weights = [(x.shape, x.dtype, x.requires_grad) for x in (module.parameters() if module else ())]
    kinds = [(type(x).__qualname__, x.ndim, x.dtype) for x in tensors_of(frame.f_locals)]
    keywords = [key for x in frame.f_locals.values() if type(x) is dict for key in x if type(key) is str]
    return Identities().digest([Same(identity), repr([parts, weights, kinds, keywords])])


def _distinct(queries: list[Query]) -> list[Query]:
    return list({(Same(x[0]), constant(x[1]), constant(list(x[2].items()))): x for x in queries}.values())


def _with_classes(conversion: Conversion, translate: Callable[[Any], Any]) -> Conversion:
    """A class may have no name to be found by, so one that a guard leads to is stored as its number."""

    def translated(guard: Any) -> Any:
        if getattr(guard.create_fn, "func", None) is not guard_global_state:
            return guard
        assumptions = guard.create_fn.keywords["assumptions"]
        assumptions = replace(assumptions, methods=[(translate(each), name) for each, name in assumptions.methods])
        return replace(guard, create_fn=functools.partial(guard_global_state, assumptions=assumptions), _hash=None)

    return replace(conversion, guards=list(map(translated, conversion.guards)))
