"""Pickles plans, graphs and guards, which name torch's operators and hold code."""

import importlib
import io
import pickle
import sys
from traceback import FrameSummary
from types import CodeType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch import fx

from ort_strategy.closures import module_of
from ort_strategy.compiler.cache.operators import is_operator, operator_name
from ort_strategy.errors import Uncacheable
from ort_strategy.ir import Node, Origin, Value
from ort_strategy.ops.registry import operator_named
from ort_strategy.torch_compat.private import CHECKPOINT_CONTEXT, Source, get_code_keys
from ort_strategy.torch_compat.sources import constructor_arguments

T = TypeVar("T")


def dumps(item: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(item)
    return stream.getvalue()


class Deferred(Generic[T]):
    """Something large that a process may never need."""

    def __init__(self, content: T | None, pickled: bytes = b"") -> None:
        self._content, self._pickled = content, pickled

    def get(self) -> T:
        content = self._content
        return pickle.loads(self._pickled) if content is None else content

    def compact(self) -> None:
        """Keep only its pickle, if it has one."""
        self._content = None if self._pickled else self._content

    def __reduce__(self) -> Any:
        self._pickled = self._pickled or dumps(self._content)
        return Deferred, (None, self._pickled)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        match item:
            case Value() | Node() | Origin():  # Most objects are these.
                return NotImplemented
            case Source():  # Its state would include its hash, which holds only in this process.
                return type(item), constructor_arguments(item)
            case FrameSummary():
                return _frame_summary, (item.filename, item.lineno, item.name)
            case CodeType():
                fields = {name: getattr(item, name) for name in get_code_keys()}
                fields["co_consts"] = tuple(_Globals(x) if type(x) is dict else x for x in item.co_consts)
                return _code, tuple(fields.values())
            case ModuleType():
                return importlib.import_module, (item.__name__,)
            case FunctionType() if "<locals>" in item.__qualname__:  # Some of torch's are made by a factory.
                home, name = sys.modules.get(item.__module__), item.__name__
                return (getattr, (home, name)) if getattr(home, name, None) is item else NotImplemented
            case fx.GraphModule():
                return _graph_module, _parts(item)
            case torch.nn.Module() | torch.Tensor() if type(item) is not torch.Tensor:
                raise Uncacheable(f"it holds a {type(item).__name__}")
        return (operator_named, (operator_name(item),)) if is_operator(item) else NotImplemented


class _Globals:
    """Dynamo's code holds those of a function that it makes. A copy of them would not do."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._module = module_of(scope)

    def __reduce__(self) -> Any:
        if self._module is None:
            raise Uncacheable("its code holds a dictionary")
        return vars, (self._module,)


def _frame_summary(file: str, line: int, name: str) -> FrameSummary:
    return FrameSummary(file, line, name, lookup_line=False)


def _code(*fields: Any) -> CodeType:
    return CodeType(*fields)


class _Position(int):
    """Of a node in its graph."""


def _parts(module: fx.GraphModule) -> tuple[Any, ...]:
    """torch's own pickle of one would trace its code again, which fails for higher-order operators."""
    positions: dict[fx.Node, Any] = {node: _Position(i) for i, node in enumerate(module.graph.nodes)}
    nodes = [(x.op, x.target, *fx.map_arg((x.args, x.kwargs), positions.__getitem__)) for x in positions]
    held = {name: getattr(module, str(name)) for op, name, *_ in nodes if op in ("get_attr", "call_module")}
    return nodes, held, {key: x for key, x in module.meta.items() if key == CHECKPOINT_CONTEXT}


def _graph_module(described: list[Any], held: dict[str, Any], meta: dict[str, Any]) -> fx.GraphModule:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for op, target, *arguments in described:
        args, kwargs = fx.node.map_aggregate(arguments, lambda x: nodes[x] if type(x) is _Position else x)
        nodes.append(graph.create_node(op, target, args, kwargs))
    module = fx.GraphModule(held, graph)
    module.meta.update(meta)
    return module
