"""Spares Dynamo from tracing the same block again and again.

Two calls of like blocks are traced, which shows what differs from one call to the next. For each further block that
has the same facts for their guards, the second call's nodes and guards are copied. Where blocks differ, the same is
tried with their parts. Anything else is traced as usual.
"""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import nn
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, UnspecializedNNModuleVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.torch_compat.dynamo import known
from ort_strategy.torch_compat.names import around
from ort_strategy.torch_compat.repeats.recording import Call, Change, Recording, Unrepeatable, require
from ort_strategy.torch_compat.repeats.template import Template
from ort_strategy.torch_compat.repeats.weights import UnbuiltWeights

_LEAST_BLOCKS = 3
_MOST_RECORDINGS = 6  # Of one group. Blocks of a few kinds may take turns.
_MOST_WITH_EFFECTS = 2  # The first alone may set something up.

_log = logging.getLogger("ort_strategy.blocks")


@contextlib.contextmanager
def repeated_blocks_traced_once(root: nn.Module | None) -> Iterator[None]:
    if root is None or not (groups := dict(_groups(root))):
        yield
        return
    traces = WeakIdKeyDictionary()  # Dynamo may start again.

    def trace_of(output: Any) -> _Trace:
        return traces.get(output) or traces.setdefault(output, _Trace(groups))

    def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        trace = functools.partial(original, module, tx, args, kwargs)
        return trace_of(tx.output).call(trace, tx, module, args, kwargs)

    def call_checkpoint(original: Callable[..., Any], checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        trace = functools.partial(original, checkpoint, tx, args, kwargs)
        return trace_of(tx.output).call(
            trace, tx, args[0].realize(), [ConstantVariable.create("checkpoint"), *args[1:]], kwargs
        )

    def note_change(original: Callable[..., Any], effects: Any, changed: Any, *args: Any, **kwargs: Any) -> Any:
        attribute = args[0] if args else None
        before = effects.store_attr_mutations.get(changed, {}).get(attribute)
        trace_of(effects.output_graph_weakref()).changes.append(Change(known(changed), attribute, before))
        return original(effects, changed, *args, **kwargs)

    def build(original: Callable[..., Any], builder: VariableBuilder, value: Any) -> Any:
        variable = original(builder, value)
        if type(value) is nn.Parameter:
            trace_of(builder.tx.output).weights.note_built(builder, value, variable)
        return variable

    with (
        around(VariableBuilder, "_wrap", build),  # Dynamo would keep a patch of `wrap_tensor` in a table.
        around(UnspecializedNNModuleVariable, "call_function", call_module),
        around(CheckpointHigherOrderVariable, "_call_function", call_checkpoint),
        around(SideEffects, "mutation", note_change),
        around(SideEffects, "store_attr", note_change),
    ):
        try:
            yield
        finally:
            traces.clear()


def _groups(module: nn.Module, ancestors: tuple[nn.Module, ...] = ()) -> Iterator[tuple[int, Hashable]]:
    """The `id` of each outermost module that has like siblings, and of its parts, with a name for their like."""
    alike = defaultdict(list)
    for child in module._modules.values():
        if child is not None and not any(child is each for each in (*ancestors, module)):
            alike[type(child), *(nn.parameter.is_lazy(x) or x.shape for x in nn.Module.parameters(child))].append(child)
    for number, children in enumerate(alike.values()):
        is_group = len(children) >= _LEAST_BLOCKS and bool(children[0]._modules)
        for child in children:
            if is_group:
                yield from ((id(part), (id(module), number, path)) for path, part in nn.Module.named_modules(child))
            else:
                yield from _groups(child, (*ancestors, module))


class _Trace:
    """The calls of blocks in one attempt at a frame."""

    def __init__(self, groups: dict[int, Hashable]) -> None:
        self.changes: list[Change] = []
        self.weights = UnbuiltWeights()
        self._groups = groups
        self._recordings: defaultdict[Hashable, list[Recording]] = defaultdict(list)
        self._templates: defaultdict[Hashable, list[Template]] = defaultdict(list)
        self._is_recording = False

    def call(self, trace: Callable[[], Any], tx: Any, module: Any, args: Sequence[Any], kwargs: Any) -> Any:
        group = self._groups.get(id(module.value)) if isinstance(module, UnspecializedNNModuleVariable) else None
        if group is None or module.source is None or self._is_recording or not tx.output.is_root_tracer():
            return trace()
        call = Call(tx, module, args, kwargs)
        for template in self._templates[group]:
            inputs = None
            with _or_traced():
                inputs = template.match(call, self.changes)
            if inputs is not None:
                return template.replay(call, inputs)
        recording = None
        with _or_traced():
            earlier = self._recordings[group]
            require(len(earlier) < _MOST_RECORDINGS, "the blocks before it differ too")
            require(sum(not x.is_pure for x in earlier) < _MOST_WITH_EFFECTS, "those before it change Python's state")
            recording = Recording(call, self.changes)
        if recording is None:
            return trace()
        self._is_recording = True
        try:
            result = recording.watch(trace)
        finally:
            self._is_recording = False
        with _or_traced():
            recording.finish()
            self._learn_from(recording, group)
        return result

    def _learn_from(self, recording: Recording, group: Hashable) -> None:
        for earlier in reversed(self._recordings[group]):
            with _or_traced():
                self._templates[group].append(Template(earlier, recording, self.weights))
                break
        self._recordings[group].append(recording)


@contextlib.contextmanager
def _or_traced() -> Iterator[None]:
    try:
        yield
    except (Unrepeatable, AttributeError, TypeError) as reason:  # Another release of torch may differ inside.
        _log.info("A block is traced again: %s", reason)
