"""Repeats a recorded call for another block."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import pgo, variables
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import handle_traced_output
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch.multiprocessing.reductions import StorageWeakRef

from ort_strategy.torch_compat.dynamo import inputs_of, is_literal, known
from ort_strategy.torch_compat.guard_facts import Same, UnknownGuard, constant, fact, has_identity
from ort_strategy.torch_compat.guards import without_repeats
from ort_strategy.torch_compat.repeats.recording import (
    SEQUENCES,
    Call,
    Change,
    Recording,
    Unrepeatable,
    is_new,
    kind_of,
    lasting,
    require,
)
from ort_strategy.torch_compat.repeats.weights import UnbuiltWeights
from ort_strategy.torch_compat.shapes import layout_expressions
from ort_strategy.torch_compat.sources import Rebasing, Values, chain

_replays = itertools.count()


class Template:
    """Making one raises `Unrepeatable` unless the two calls differ only as those of like blocks do."""

    def __init__(self, earlier: Recording, recording: Recording, weights: UnbuiltWeights) -> None:
        require(recording.is_pure, "it changes Python's state")
        require(earlier.outline == recording.outline, "its arguments differ from the last block's")
        require(earlier.call.source != recording.call.source, "it is the same module")
        require(
            list(map(_work, earlier.nodes)) == list(map(_work, recording.nodes)), "it does other work than the last"
        )
        # Advancing one is no change to Dynamo.
        shared = (x for key, x in recording.touched.items() if key in earlier.touched)
        require(not any(issubclass(type(x), LocalGeneratorObjectVariable) for x in shared), "it shares a generator")
        self._recording, self._output, self._weights = recording, recording.call.tx.output, weights
        self._values = Values(self._output.root_tx.f_locals, self._output.root_tx.f_globals)
        to_earlier = Rebasing({recording.call.source: earlier.call.source})
        self._results = _tensors(recording.result)  # This looks at lazy results, which adds their guards.
        self._learn_guards(to_earlier)
        self._learn_inputs(earlier, to_earlier)
        self._objects = recording.objects()
        self._check_objects(to_earlier)
        self._check_results()

    def _learn_guards(self, own: Rebasing) -> None:
        guards = without_repeats(guard for guard in self._output.guards if own.moves(guard.originating_source))
        try:
            self._facts = [(guard, fact(guard, self._values)) for guard in guards]
        except UnknownGuard as kind:
            raise Unrepeatable(f"it has a guard of the kind {kind}") from None
        self._key_orders = {x: len(self._values[x]) for x in self._output.guard_on_key_order if own.moves(x)}
        built = [(source, value, known(x)) for source, value, x in self._recording.built if own.moves(source)]
        require(not any(type(x) is variables.SymNodeVariable for *_, x in built), "a number of its own varies")
        # Dynamo knew these under another name, and does not always guard on that.
        self._shared = {source for source, _, x in built if x.source and not own.moves(x.source)}
        read = (*(guard.originating_source for guard in guards), *(source for source, *_ in built))
        self._sources = list({link: None for source in read for link in chain(source) if own.moves(link)})
        own_tensors = (x for x in self._output.input_source_to_var.items() if own.moves(x[0]))
        self._tensors = {source: variable.as_proxy().node for source, variable in own_tensors}
        shapes = (getattr(node.meta["example_value"], "shape", [None]) for node in self._tensors.values())
        require(all(type(size) is int for shape in shapes for size in shape), "a size of its own varies")

    def _learn_inputs(self, earlier: Recording, to_earlier: Rebasing) -> None:
        """A node may be reached in several ways. Two calls show which one counts."""
        before, now = ([leaf.as_proxy().node for leaf in each.leaves] for each in (earlier, self._recording))
        self._arguments = now
        self._varies = [old is not new for old, new in zip(before, now, strict=True)]
        expected = {new: old for old, new in zip(before, now, strict=True) if old is not new}
        require(expected.keys().isdisjoint(self._tensors.values()), "it is given a tensor of its own")
        for source, node in self._tensors.items():
            counterpart = self._output.input_source_to_var.get(to_earlier[source])
            expected[node] = counterpart and counterpart.as_proxy().node
        self._inputs = inputs_of(self._recording.nodes)
        predicted = [expected.get(node, node) for node in self._inputs]
        require(predicted == inputs_of(earlier.nodes), "it reads other tensors than the last block")

    def _check_results(self) -> None:
        own, attributes = set(self._recording.nodes), self._output.side_effects.store_attr_mutations
        nodes = dict.fromkeys(x.as_proxy().node for x in self._results)
        require(all(x in own or x in self._arguments for x in nodes), "it returns a tensor from elsewhere")
        require(not any(x in attributes for x in self._results), "a result has attributes")
        made = [node.meta["example_value"] for node in nodes if node in own]
        given = [x for node in self._inputs if isinstance(x := node.meta.get("example_value"), torch.Tensor)]
        require(all(x.layout is torch.strided and not x.is_nested for x in (*made, *given)), "a tensor is sparse")
        storages = {StorageWeakRef(x.untyped_storage()) for x in made}
        are_apart = len(storages) == len(made) and storages.isdisjoint(
            StorageWeakRef(x.untyped_storage()) for x in given
        )
        require(are_apart, "a result shares memory")
        # The caller may yet reshape a result in place.
        self._examples = {node: _fresh(node.meta["example_value"]) for node in nodes if node in own}
        layouts = zip(map(layout_expressions, made), map(layout_expressions, self._examples.values()), strict=True)
        require(all(traced == copied for traced, copied in layouts), "a result has gaps")
        self._result = _copy(self._recording.result, lambda x: x)

    def _check_objects(self, rebasing: Rebasing) -> None:
        """Guards speak of objects as they were before the frame, and not of which one is which."""
        effects, counterparts = self._output.side_effects, dict[int, Any]()
        for source in self._sources:
            ours, theirs = self._values[source], self._values[rebasing[source]]
            is_apart = not has_identity(theirs) or counterparts.setdefault(id(theirs), ours) is ours
            require(is_apart, "it has one object where the last block has two")
            if ours is theirs:
                continue
            require(source not in self._shared, "it does not share what the last block shares")
            # Reading an object's `__dict__` leaves no guard on what it lacks.
            require(_attribute_names(ours) == _attribute_names(theirs), "a part of it has other attributes")
            is_seen = id(theirs) in self._objects and type(constant(theirs)) is Same
            require(not is_seen, "one block has seen a part of another")
            for value, place in ((ours, source), (theirs, rebasing[source])):
                if value in effects:
                    require(not effects.is_modified(known(effects[value])), "the frame has changed a part of it")
                    require(getattr(effects[value].source, "name", "") == place.name, "a part of it has another name")

    def match(self, call: Call, changes: Sequence[Change]) -> dict[fx.Node, fx.Node]:
        """The inputs of `call` for those of the recorded one. Raises `Unrepeatable` if it might do something else."""
        recording, rebasing = self._recording, Rebasing({self._recording.call.source: call.source})
        outline, leaves = call.arguments()
        arguments = [leaf.as_proxy().node for leaf in leaves]
        require((outline, call.context()) == (recording.outline, recording.context), "its arguments or modes differ")
        pairs = list(zip(self._arguments, arguments, self._varies, strict=True))
        require(all(varies or old is new for old, new, varies in pairs), "it is given another shared tensor")
        changed = (change.variable for change in lasting(changes[recording.changes_seen :], self._output.side_effects))
        are_harmless = (is_new(x) and id(x) not in recording.touched for x in changed)
        require(all(are_harmless), "Python's state has changed since the last block")
        guards = [rebasing.guard(guard) for guard, _ in self._facts]
        for guard, (_, expected) in zip(guards, self._facts, strict=True):
            require(fact(guard, self._values) == expected, f"{guard.name} differs")
        lengths = self._key_orders.items()
        require(all(len(self._values[rebasing[x]]) == length for x, length in lengths), "a dictionary differs")
        self._check_objects(rebasing)

        copies = {old: new for old, new, _ in pairs}
        for source, node in self._tensors.items():
            copies[node] = copy = self._weights.placeholder(
                call.tx, rebasing[source], self._values[rebasing[source]], node
            )
            is_alike = copy.meta["example_value"] is node.meta["example_value"] or kind_of(copy) == kind_of(node)
            require(is_alike, f"{rebasing[source].name} differs")
        for guard in guards:
            if guard.create_fn_name() != "TENSOR_MATCH":  # That came with its placeholder.
                self._output.guards.add(guard, collect_debug_stack=False)
        self._output.guard_on_key_order.update(map(rebasing.__getitem__, self._key_orders))
        self._note_numbers(rebasing)
        return copies

    def _note_numbers(self, rebasing: Rebasing) -> None:
        """Dynamo makes a number an input of the graph once it has seen two values in one place."""
        seen = pgo.get_code_state()[pgo.CodeId.make(self._output.root_tx.f_code)].automatic_dynamic
        for source in self._sources:
            if type(self._values[source]) in (int, float) and source.name in seen:
                seen[rebasing[source].name] |= seen[source.name]

    def replay(self, call: Call, copies: dict[fx.Node, fx.Node]) -> VariableTracker:
        """`copies` is what `match` gave."""
        self._copy_nodes(call, copies)
        results = dict(zip(self._arguments, call.arguments()[1], strict=True))
        for node, example in self._examples.items():
            proxy = fx.Proxy(copies[node], self._output.current_tracer)
            results[node] = handle_traced_output(_fresh(example), call.tx, proxy, {}, None, variables.TensorVariable)
        return _copy(self._result, lambda x: results[x.as_proxy().node])

    def _copy_nodes(self, call: Call, copies: dict[fx.Node, fx.Node]) -> None:
        """They keep the recorded examples, which only Python's own view of a result may change."""
        recording, number, stacks = self._recording, next(_replays), dict[Any, Any]()
        paths = [_path(each.module) for each in (recording.call, call)]
        for node in recording.nodes:
            if node.op == "get_attr":  # Dynamo finds a subgraph by its node's name, so the next one must stay free.
                copy = self._output.graph.create_node(node.op, node.target, name=f"copy_of_{node.name}")
                copy.meta = dict(node.meta)
            else:
                copy = self._output.graph.node_copy(node, lambda x: copies.get(x, x))
            copies[node] = copy
            stack = node.meta.get("nn_module_stack") or {}
            if (key := tuple(stack)) not in stacks:
                inner = itertools.islice(stack.items(), len(recording.callers), None)
                renamed = {f"{name}#{number}": (path.replace(*paths, 1), kind) for name, (path, kind) in inner}
                stacks[key] = call.tx.nn_module_stack | renamed
            copy.meta["nn_module_stack"] = stacks[key]


def _work(node: fx.Node) -> tuple[Any, ...]:
    return node.op, node.op == "get_attr" or node.target, repr(fx.map_arg((node.args, node.kwargs), lambda _: None))


def _attribute_names(item: Any) -> set[str]:
    return set() if isinstance(item, torch.Tensor | type) else set(getattr(item, "__dict__", ()))


def _path(module: Any) -> str:
    """As Dynamo's stacks of modules have it."""
    return re.sub(r"\._modules\['([^']+)'\]", r".\1", module.get_nn_module_stack_source().name)


def _fresh(example: torch.Tensor) -> torch.Tensor:
    """With memory of its own, and a history if it needs a gradient. No backward follows that."""
    with example.fake_mode, torch.enable_grad():  # type: ignore[attr-defined]
        return example.clone()


def _tensors(result: Any) -> list[Any]:
    kind = type(result := result.realize())
    if kind in SEQUENCES and result.source is None:
        return [x for item in result.items for x in _tensors(item)]
    require(kind is variables.TensorVariable or is_literal(result), f"it returns a {kind.__name__}")
    return [result] if kind is variables.TensorVariable else []


def _copy(result: Any, replace_tensor: Callable[[Any], Any]) -> Any:
    kind = type(result := result.realize())
    if kind in SEQUENCES:
        items = [_copy(item, replace_tensor) for item in result.items]
        return kind(items, mutation_type=None if result.mutation_type is None else ValueMutationNew())
    return variables.ConstantVariable.create(result.value) if is_literal(result) else replace_tensor(result)
