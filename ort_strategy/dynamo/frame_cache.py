"""Keeps what Dynamo makes of a whole call on disk, so that another process need not trace it.

An entry has Dynamo's code and guards, and a digest of the facts that those found. It serves a call whose facts are the
same. Its guards are then built anew on that call's objects.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

from ort_strategy.compiler.cache import pickling
from ort_strategy.compiler.cache.fingerprint import fingerprint
from ort_strategy.compiler.cache.identities import Identities
from ort_strategy.compiler.cache.key import circumstances
from ort_strategy.compiler.cache.store import Store, failure_reported_to, log
from ort_strategy.compiler.graph import Binding
from ort_strategy.dynamo.entry_frames import called_module, target_of
from ort_strategy.dynamo.guards import OWN_READERS, guard_global_state
from ort_strategy.dynamo.settings import SeenSizes
from ort_strategy.errors import Uncacheable
from ort_strategy.options import Options, SkipCheck
from ort_strategy.source_files import is_library
from ort_strategy.torch_compat.guard_facts import Same, constant, fact
from ort_strategy.torch_compat.modules import global_hook_tables, named_tree
from ort_strategy.torch_compat.private import GuardedCode, OutputGraph, pytree
from ort_strategy.torch_compat.queries import Query, recording_queries
from ort_strategy.torch_compat.sources import Values
from ort_strategy.torch_compat.stored_frames import Conversion

_MOST_VARIANTS_TRIED = 8


@dataclass(frozen=True)
class _Entry:
    digest: str
    conversion: Conversion
    queries: list[Query]
    code: CodeType
    binding: Binding
    seen_sizes: dict[Any, Any]


class FrameEntry:
    """The place in the cache of one call, while it lacks a graph. Whatever goes wrong here is a miss."""

    def __init__(self, frame: Any, options: Options) -> None:
        self._frame, self._key = frame, ""
        self._queries: list[Query | None] = []
        self._conversion: Conversion | None = None
        self._traced: list[CodeType] = []
        # Saved passes need a trace, and neither frozen attributes nor hooks for all modules have guards to compare.
        if not (options.save_ir or SkipCheck.BUILD_GRADIENT in options.skip_check or any(global_hook_tables())):
            with failure_reported_to(self._give_up):
                self._store = Store(options.cache_dir)
                self._key = fingerprint([circumstances(options), options.exclude, _outline(frame)])

    def ahead_of_other_processes(self) -> contextlib.AbstractContextManager[None]:
        return self._store.ahead_of_other_processes(self._key) if self._key else contextlib.nullcontext()

    def load(
        self, load_graph: Callable[[Binding], Callable[..., Any] | None], seen_sizes: SeenSizes, state: dict[str, Any]
    ) -> GuardedCode | None:
        for pickled in itertools.islice(self._store.variants(self._key) if self._key else (), _MOST_VARIANTS_TRIED):
            try:
                entry: _Entry = pickle.loads(pickled)  # It may name a function that is gone.
                guards = self._guards_if_fit(entry)
                graph = guards and load_graph(entry.binding)
            except Exception as error:  # If it is one that the user should see, tracing meets it again.
                log.info("A cached call does not fit: %s", error)
                continue
            if graph:
                seen_sizes.update(entry.seen_sizes | dict(seen_sizes))
                return entry.conversion.install(entry.code, graph, guards, self._frame, state)
        return None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """While Dynamo traces the call."""
        with recording_queries(self._queries) if self._key else contextlib.nullcontext():
            try:
                yield
            except Exception:
                self._give_up("it is not one graph")
                raise

    def take(self, output: OutputGraph) -> None:
        """Dynamo has built its guards."""
        with failure_reported_to(self._give_up):
            if self._key:
                self._conversion, self._traced = Conversion.of(output), list(output.tracing_context.traced_code)

    def store(self, code: CodeType, binding: Binding, seen_sizes: SeenSizes) -> None:
        """Dynamo is done, and the call has not run yet."""
        if self._conversion is None or binding.location is None:
            return
        with failure_reported_to(self._give_up):
            if None in self._queries:
                raise Uncacheable("Dynamo took the result of a call for a constant")
            queries = _distinct(list(filter(None, self._queries)))
            digest, identities = self._digest(self._conversion, queries)
            for traced in self._traced:
                if traced not in identities.codes and not is_library(traced.co_filename):
                    raise Uncacheable(f"no guard leads to the code of {traced.co_qualname}")
            numbers = {id(each): number for number, each in enumerate(identities.classes)}
            conversion = _with_classes(self._conversion, lambda each: numbers.get(id(each), each))
            pickled = pickling.dumps(_Entry(digest, conversion, queries, code, binding, dict(seen_sizes)))
            variant = fingerprint([digest, binding.location.key, binding.location.variant])[:8]
            self._store.write(self._key, variant, pickle.dumps(pickled))

    def _guards_if_fit(self, entry: _Entry) -> Any:
        digest, identities = self._digest(entry.conversion, entry.queries)
        if digest != entry.digest:
            raise Uncacheable("the model, its code or its arguments differ")
        conversion = _with_classes(entry.conversion, lambda x: identities.classes[x] if type(x) is int else x)
        return conversion.guard(self._frame)

    def _digest(self, conversion: Conversion, queries: list[Query]) -> tuple[str, Identities]:
        values, identities = Values(self._frame.f_locals, self._frame.f_globals | conversion.globals), Identities()
        # The guards with no source are on torch's settings, which the key covers, and on sizes.
        facts = [fact(guard, values, OWN_READERS) for guard in conversion.guards if guard.name]
        lengths = [len(values[source]) for source in conversion.key_orders]
        answers = [constant(function(*args, **kwargs)) for function, args, kwargs in queries]
        return identities.digest([facts, lengths, answers]), identities

    def _give_up(self, reason: object) -> None:
        log.info("A call will be traced again by the next process: %s", reason)
        self._key, self._conversion = "", None


def _outline(frame: Any) -> str:
    """Enough of the call to tell it from most others. It only spares the trying of entries that would not fit."""
    target, module = target_of(frame), called_module(frame)
    function = target.__func__ if type(target) is MethodType else target
    identity = Same(type(target) if isinstance(target, nn.Module) else getattr(function, "__code__", type(function)))
    parts = [(name, type(part).__qualname__, part.training) for name, part in (named_tree(module) if module else ())]
    weights = [(x.shape, x.dtype, x.requires_grad) for x in (module.parameters() if module else ())]
    arguments = pytree.tree_leaves([frame.f_locals["args"], frame.f_locals["kwargs"]])
    kinds = [(x.ndim, x.dtype) if isinstance(x, torch.Tensor) else type(x).__qualname__ for x in arguments]
    return Identities().digest([identity, repr([parts, weights, kinds, list(frame.f_locals["kwargs"])])])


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
