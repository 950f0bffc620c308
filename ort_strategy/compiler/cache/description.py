"""Everything on torch's side that decides what tracing a Dynamo graph gives."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ort_strategy.aot.conversion import origin_of
from ort_strategy.aot.weights import is_fixed_weight
from ort_strategy.errors import Uncacheable
from ort_strategy.torch_compat.aot import prepare_module
from ort_strategy.torch_compat.guard_facts import LITERALS
from ort_strategy.torch_compat.private import (
    CHECKPOINT_CONTEXT,
    FakeTensor,
    GlobalStateGuard,
    VariableFunctions,
    attention_settings,
    function_mode_stack,
    functorch_config,
    kernels_from_python,
    shape_config,
)
from ort_strategy.torch_compat.shapes import SYMBOLIC_NUMBERS, expression_of, layout_expressions

# Replacing a backend's kernel changes no graph, since tracing runs none. torch fills the last key at the first `vmap`.
_HARMLESS_KEYS = {"CPU", "CUDA", "MPS", "XPU", "Meta", "FuncTorchBatched"}
_HARMLESS_KEYS |= {"PythonTLSSnapshot", "FuncTorchDynamicLayerFrontMode"}  # From 2.14, it fills these on import.


def describe_graph(module: fx.GraphModule) -> tuple[str, list[Any]]:
    """The calls of a graph, with the lines that they come from, and the objects that this text refers to by number.

    The names of its nodes make no difference.
    """
    objects: dict[int, tuple[_Word, Any]] = {}

    def refer_to(item: Any) -> Any:
        if isinstance(item, fx.GraphModule):
            return describe(item)
        if type(item) in LITERALS or isinstance(item, SYMBOLIC_NUMBERS):
            return expression_of(item)
        return objects.setdefault(id(item), (_Word(f"object{len(objects)}"), item))[0]

    @functools.cache
    def describe(part: fx.GraphModule) -> _Word:
        positions = {node: _Word(f"%{position}") for position, node in enumerate(part.graph.nodes)}
        lines = [refer_to(part.meta.get(CHECKPOINT_CONTEXT))]
        for node in positions:
            target: Any = None if node.op == "placeholder" else node.target
            if node.op == "call_method":
                target = target, getattr(torch.Tensor, target, None)
            elif node.op in ("get_attr", "call_module"):
                target = operator.attrgetter(target)(part)
            origin, call = origin_of(node, "", backward=False), (target, node.args, node.kwargs)
            words = fx.node.map_aggregate(call, lambda x: positions[x] if isinstance(x, fx.Node) else refer_to(x))
            lines.append((node.op, words, origin.source, origin.module))
        return _Word(hashlib.blake2b(repr(lines).encode()).hexdigest())

    return str(describe(module)), [item for _, item in objects.values()]


class _Word(str):
    """It stands in a text without quotes, so that no string of the graph's can be taken for it."""

    __repr__ = str.__str__


def describe_inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """The inputs as tracing sees them: a symbolic size by its name, whatever its value is this time."""
    for item in inputs:
        is_plain = type(item) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
        if not (
            isinstance(item, SYMBOLIC_NUMBERS) or (is_plain and item.layout is torch.strided and not item.is_nested)
        ):
            raise Uncacheable(f"it takes a {type(item).__name__}")
    # A parameter of fixed sizes is traced as it is, and a fake one is slow to make. torch passes a string by.
    are_fixed = list(map(is_fixed_weight, module.graph.find_nodes(op="placeholder"), inputs))
    others = ["" if is_fixed else x for x, is_fixed in zip(inputs, are_fixed, strict=True)]
    fakes = prepare_module(module, others, {})[4]
    identities: dict[int, int] = {}
    storages: dict[StorageWeakRef, int] = {}

    def describe(x: Any, given: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return expression_of(x)
        flags = x.requires_grad, x.is_leaf, x._is_view(), x.is_conj(), x.is_neg(), x.is_inference()
        identity = identities.setdefault(id(given), len(identities))
        storage = storages.setdefault(StorageWeakRef(given.untyped_storage()), len(storages))
        return x.dtype, x.device, layout_expressions(x), flags, identity, storage

    rows = zip(inputs, fakes, are_fixed, strict=True)
    return repr([describe(given if is_fixed else fake, given) for given, fake, is_fixed in rows])


def share_memory(inputs: Sequence[Any]) -> bool:
    storages = [StorageWeakRef(x.untyped_storage()) for x in inputs if isinstance(x, torch.Tensor)]
    return len(set(storages)) < len(storages)


def describe_settings() -> Any:
    """The modes and flags that operators consult while they are traced."""
    if torch.compiler.config.force_disable_caches:
        raise Uncacheable("torch's caches are switched off")
    if any(name.startswith("aten/") and name.rpartition("/")[2] not in _HARMLESS_KEYS for name in kernels_from_python):
        raise Uncacheable("an ATen operator has been redefined")
    backends = torch.backends
    return [
        # Grad mode, autocast, the default dtype, determinism, reduced precision and the number of threads.
        GlobalStateGuard().__getstate__(),
        torch.is_inference_mode_enabled(),
        function_mode_stack(),
        attention_settings(),
        [backends.mkldnn.enabled, backends.cudnn.enabled, backends.mha.get_fastpath_enabled()],
        [backends.opt_einsum.enabled, backends.opt_einsum.strategy, backends.cpu.get_cpu_capability()],
        _replaced_functions(),
        functorch_config.get_config_copy(),
        shape_config.get_config_copy(),  # type: ignore[attr-defined]
    ]


def _replaced_functions() -> dict[str, Any]:
    """A graph shows only the outermost call of torch's, and not the functions that it calls in turn."""
    computing = {*dir(VariableFunctions), *torch.functional.__all__}
    return {
        f"{owner.__name__}.{name}": member
        for owner in (torch, torch.nn.functional, torch.Tensor)
        for name, member in sorted(vars(owner).items())
        if isinstance(member, FunctionType | functools.partial) and not _comes_with_torch(member)
        if owner is not torch or name in computing
    }


def _comes_with_torch(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in ("torch", "contextlib", "typing", "typing_extensions")
