"""Spares Dynamo the needless work that it does for each weight and each node, which copying a block does not save."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import fx, nn

from ort_strategy.torch_compat.names import Patch, around, optional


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
def remembered_stack_lines() -> Patch:
    """Each node gets its stack as text. Few of the lines differ."""
    texts: dict[Any, str] = {}

    def recall(original: Callable[..., str], stack: Any, frame: traceback.FrameSummary, **style: Any) -> str:
        if frame.locals:
            return original(stack, frame, **style)
        key = *frame, frame.end_lineno, frame.colno, frame.end_colno, *style.items()
        return texts.get(key) or texts.setdefault(key, original(stack, frame, **style))

    return around(traceback.StackSummary, "format_frame_summary", recall)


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
