"""Spares Dynamo the needless work that it does for each weight and each node, which copying a block does not save."""

import itertools
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import fx, nn

from ort_strategy.torch_compat.names import Patch, around, optional
from ort_strategy.torch_compat.sources import compiled


@optional
def no_names_for_export() -> Patch:
    """For `torch.export`, Dynamo names each weight once for every module that it lies under."""
    return patch("torch._dynamo.output_graph.OutputGraph.add_fqn_info_for_inlined_modules", lambda *_: None)


@optional
def no_code_for_assertions() -> Patch:
    """Dynamo generates and compiles the whole graph's Python for a module that only takes its assertions."""
    from torch._dynamo import config
    from torch._dynamo.output_graph import OutputGraph
    from torch.fx._lazy_graph_module import _LazyGraphModule

    def finish(original: Callable[..., Any], output: OutputGraph, *args: Any, **kwargs: Any) -> Any:
        def recompile(original: Callable[..., Any], module: fx.GraphModule) -> Any:
            # The module that is kept has the same graph, but is a lazy one.
            is_needless = module.graph is graph and not isinstance(module, _LazyGraphModule)
            return None if is_needless and config.use_lazy_graph_module else original(module)

        graph = output.graph
        with around(fx.GraphModule, "recompile", recompile):
            return original(output, *args, **kwargs)

    return around(OutputGraph, "compile_and_call_fx_graph", finish)


@optional
def no_stacks_for_inputs() -> Patch:
    """Dynamo writes out the user's stack for each node that has none yet. Only an operator's is ever read."""
    from torch._dynamo.output_graph import SubgraphTracer

    def create(original: Callable[..., fx.Node], *args: Any, **kwargs: Any) -> fx.Node:
        if (node := original(*args, **kwargs)).op == "placeholder":
            node.stack_trace = ""
        return node

    return around(SubgraphTracer, "create_node", create)


def sources_compiled_once() -> Patch:
    """A guard finds its value by evaluating each step of its source from text. Like blocks have the same steps."""
    return patch("torch._guards.eval", lambda text, *scopes: eval(compiled(text), *scopes), create=True)


@optional
def fixed_sizes_without_symbols() -> Patch:
    """torch takes a weight's sizes and strides through SymPy, and gets the same numbers back."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    def describe(
        original: Callable[..., Any], shapes: Any, size: Any, stride: Any, offset: Any, *args: Any, **kwargs: Any
    ) -> Any:
        context = kwargs.get("symbolic_context")
        is_fixed = (
            context is not None
            and all(type(number) is int for number in (*size, *stride, offset))
            and {*context.dynamic_sizes} <= {DimDynamic.STATIC}
            and {*context.dynamic_strides} <= {DimDynamic.STATIC, DimDynamic.INFER_STRIDE}
            and not any((*context.constraint_sizes, *context.constraint_strides, kwargs.get("hint_overrides")))
        )
        if is_fixed:
            return tuple(size), tuple(stride), offset
        return original(shapes, size, stride, offset, *args, **kwargs)

    return around(ShapeEnv, "_create_symbolic_sizes_strides_storage_offset", describe)


@optional
def no_size_guards_sought_for_weights() -> Patch:
    """Their own guards have their sizes. torch still writes out a condition for each, and then drops it."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def produce(original: Callable[..., Any], shapes: Any, fakes: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("ignore_static") and kwargs.get("input_contexts"):
            may_vary = [not isinstance(x, nn.Parameter) or x._has_symbolic_sizes_strides for x in fakes]
            lists = fakes, sources, kwargs["input_contexts"]
            fakes, sources, kwargs["input_contexts"] = (list(itertools.compress(x, may_vary)) for x in lists)
        return original(shapes, fakes, sources, *args, **kwargs)

    return around(ShapeEnv, "produce_guards_verbose", produce)
